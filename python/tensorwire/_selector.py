"""Waiting on many pipes and listeners at once."""

from __future__ import annotations

import asyncio
import contextlib
import select
from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from tensorwire import _arguments, _core, _process
from tensorwire._arguments import Timeout
from tensorwire._awaiting import Countdown, Sleeper
from tensorwire._context import Context, Listener
from tensorwire._errors import ClosedError
from tensorwire._pipe import Pipe

Member: TypeAlias = Pipe | Listener
_Given = TypeVar("_Given", bound=Member)

# `poll` takes its milliseconds as a C int.
_LONGEST_POLL_SECONDS = 3600


class Selector:
    """Waits on many pipes and listeners of one context, at a cost that ignores the idle ones.

    A member is ready while it has a message to receive or a peer to accept, and once it has ended.
    So remove one that has ended. Any thread may add or remove members while another waits.
    """

    def __init__(self, context: Context, members: Iterable[Member] = ()) -> None:
        if not isinstance(context, Context):
            raise _arguments.wrong_type("context", "a Context", context)
        self._native = context._native.selector()
        self._members: dict[int, Member] = {}
        for member in members:
            self.add(member)

    def add(self, member: Member) -> None:
        """Add a pipe or a listener, which the selector then keeps alive."""
        native = _native_of(member)
        self._members[id(member)] = member
        try:
            self._native.add(native, id(member))
        except BaseException:
            del self._members[id(member)]
            raise

    def remove(self, member: Member) -> None:
        """Remove a member, if it is one."""
        if self._members.pop(id(member), None) is not None:
            self._native.remove(_native_of(member))

    def wait(self, *, timeout: Timeout = None) -> list[Member]:
        """The ready members, once there is one. An empty list if the timeout passes first."""
        countdown = Countdown(timeout)
        while True:
            # The library has already given up what a call that was cut short has left unclaimed.
            keys = [id(one) for one in _process.with_unclaimed() if id(one) in self._members]
            keys += self._native.wait(0 if keys else countdown.left())
            found = map(self._members.get, dict.fromkeys(keys))
            ready = [member for member in found if member is not None]
            for member in ready:
                if isinstance(member, Pipe):
                    member._inbox.note_selected()
            if ready or countdown.left() == 0:
                return ready

    async def wait_async(self, *, timeout: Timeout = None) -> list[Member]:
        """As `wait`."""
        countdown = Countdown(timeout)
        await asyncio.sleep(0)  # A member that stays ready must not starve the other tasks.
        while not (ready := self.wait(timeout=0)) and countdown.left() != 0:
            operation = self._native.start_wait()
            try:
                await Sleeper().sleep(countdown.left(), operation)
            finally:
                operation.stop()
        return ready

    def close(self) -> None:
        """Let go of the members, which go on. Pending and later waits raise `ClosedError`."""
        self._native.close()
        self._members.clear()

    def __len__(self) -> int:
        return len(self._members)

    def __enter__(self) -> Selector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Selector:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


def wait(members: Iterable[_Given], timeout: Timeout = None) -> list[_Given]:
    """Those of the pipes and listeners that have a message or a peer, or have ended.

    It waits until there is one, and gives an empty list if the timeout passes first, or if there
    are no members. They may be of several contexts. For a long list, a `Selector` is faster.
    """
    countdown = Countdown(timeout)
    given = list(members)
    groups: dict[Context, list[Member]] = {}
    for member in given:
        _native_of(member)
        groups.setdefault(member._context, []).append(member)
    with contextlib.ExitStack() as stack:
        selectors: dict[Context, Selector] = {}

        def look(context: Context, seconds: float | None) -> list[Member]:
            try:
                if context not in selectors:
                    selectors[context] = stack.enter_context(Selector(context, groups[context]))
                return selectors[context].wait(timeout=seconds)
            except ClosedError:
                return groups[context]  # They have ended with their context.

        while True:
            seconds = countdown.left() if len(groups) == 1 else 0
            ready = {id(member) for context in groups for member in look(context, seconds)}
            if ready or not groups or countdown.left() == 0:
                return [member for member in given if id(member) in ready]
            _sleep_until_any(selectors.values(), countdown.left())


def _sleep_until_any(selectors: Iterable[Selector], seconds: float | None) -> None:
    mailbox = _core.Mailbox()
    with contextlib.ExitStack() as stack:
        for selector in selectors:
            operation = selector._native.start_wait()
            stack.callback(operation.stop)
            if not operation.watch(mailbox):
                return
        poller = select.poll()
        poller.register(mailbox, select.POLLIN)
        poller.poll(None if seconds is None else min(seconds, _LONGEST_POLL_SECONDS) * 1000)


def _native_of(member: Member) -> _core.Pipe | _core.Listener:
    if isinstance(member, Listener):
        return member._native
    if not isinstance(member, Pipe):
        raise _arguments.wrong_type("member", "a Pipe or a Listener", member)
    return member

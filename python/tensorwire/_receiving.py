"""How the tasks that receive from one pipe take turns, and overlap their transfers."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from typing import TYPE_CHECKING

from tensorwire import _core
from tensorwire._awaiting import Countdown, Sleeper, complete
from tensorwire._errors import TimedOutError

if TYPE_CHECKING:
    from tensorwire._core import _Destination

# A thread or another event loop that has the turn to receive cannot wake this loop.
_TURN_POLL_SECONDS = 0.001
_BEHIND_ANOTHER = "timed out behind another call that receives from this pipe"
_STILL_ARRIVING = "timed out while the message was still arriving; a later call gets it"


class Call(Sleeper):
    """One call that needs the turn: a `recv_async` if it `receives`, or a peek or a discard."""

    # How many are in the lines of this process.
    count = 0

    def __init__(
        self, *, receives: bool = False, into: _Destination = None, reserved: bool = False
    ) -> None:
        super().__init__()
        self.reserved = reserved
        self.receives = receives
        self.into = into


class Line:
    """The calls of one event loop, oldest first. Leaving costs the same from any place."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._calls: OrderedDict[Call, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._calls)

    def first(self) -> Call:
        return next(iter(self._calls))

    def receiver_at(self, place: int) -> Call | None:
        call = next(itertools.islice(self._calls, place, None), None)
        return call if call is not None and call.receives else None

    def join(self, call: Call) -> None:
        self._calls[call] = None
        Call.count += 1
        self.first().wake()  # It may read ahead for this one.

    def leave(self, call: Call) -> None:
        was_first = self.first() is call
        del self._calls[call]
        Call.count -= 1
        if was_first and self._calls:
            self.first().wake()


async def take_turn(inbox: _core.Inbox, line: Line, call: Call, countdown: Countdown) -> None:
    while line.first() is not call:
        if countdown.left() == 0:
            raise TimedOutError(_BEHIND_ANOTHER)
        await call.sleep(countdown.left())
    while not inbox.try_take_turn(call.reserved):
        if countdown.left() == 0:
            raise TimedOutError(_BEHIND_ANOTHER)
        await asyncio.sleep(_TURN_POLL_SECONDS)


async def await_message(inbox: _core.Inbox, countdown: Countdown) -> None:
    if not inbox.has_message():
        operation = inbox.start_peek(countdown.left())
        try:
            await complete(operation)
        finally:
            inbox.finish_peek(operation)


async def await_read(inbox: _core.Inbox, line: Line, timeout: float | None) -> None:
    """Waits for the first message's read, if it has one, and reads ahead for the calls behind."""
    if (read := inbox.first_read()) is None:
        return
    countdown = Countdown(timeout)
    peek = None
    more_may_come = True
    try:
        while read.is_under_way():
            if countdown.left() == 0:
                raise TimedOutError(_STILL_ARRIVING)
            if peek is None and more_may_come:
                behind = line.receiver_at(inbox.length())
                if behind is not None and inbox.may_read_ahead(behind.into):
                    peek = inbox.start_peek(None)
            await line.first().sleep(countdown.left(), read, *([] if peek is None else [peek]))
            if peek is not None and not peek.is_under_way():
                ended, peek = peek, None
                more_may_come = ended.succeeded()
                _read_ahead(inbox, line, ended)
    finally:
        if peek is not None:
            inbox.finish_peek_ahead(peek)


def _read_ahead(inbox: _core.Inbox, line: Line, peek: _core.Operation) -> None:
    behind = line.receiver_at(inbox.length())
    inbox.finish_peek_ahead(peek)
    if behind is not None and peek.succeeded():
        # Whatever is wrong with that call, it raises in its own turn.
        with contextlib.suppress(Exception):
            inbox.read_ahead(behind.into)

"""Lets coroutines wait for the library's operations."""

import asyncio
import math
import time
import weakref

from tensorwire import _core
from tensorwire._arguments import Timeout
from tensorwire._errors import TimedOutError


class Countdown:
    """One timeout, spent over several steps."""

    def __init__(self, timeout: Timeout) -> None:
        seconds = _core.seconds(timeout)
        self._end = None if seconds in (None, math.inf) else time.monotonic() + (seconds or 0)

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0)


class _Waiters:
    """The futures of one event loop, by the id of the operation that each waits for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.mailbox = _core.Mailbox()
        self.futures: dict[int, asyncio.Future[bool]] = {}
        loop.add_reader(self.mailbox.fileno(), self._wake)

    def _wake(self) -> None:
        for number, _ in self.mailbox.take():
            if (future := self.futures.get(number)) is not None:
                _resolve(future, True)


# Each loop owns its waiters, through its reader, so that they end when it closes.
_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Waiters]] = (
    weakref.WeakKeyDictionary()
)


def _resolve(future: asyncio.Future[bool], ended: bool) -> None:
    if not future.done():
        future.set_result(ended)


async def watch(operation: _core.Operation, timeout: float | None = None) -> None:
    """Waits for the operation's end. It goes on if this is cancelled or times out."""
    loop = asyncio.get_running_loop()
    waiters = _waiters[loop]() if loop in _waiters else None
    if waiters is None:
        waiters = _Waiters(loop)
        _waiters[loop] = weakref.ref(waiters)
    if not operation.watch(waiters.mailbox):
        return
    future: asyncio.Future[bool] = loop.create_future()
    waiters.futures[operation.id] = future
    timer = None if timeout is None else loop.call_later(timeout, _resolve, future, False)
    try:
        if not await future:
            raise TimedOutError(
                "timed out while the message was still arriving; a later call gets it"
            )
    finally:
        del waiters.futures[operation.id]
        if timer is not None:
            timer.cancel()


async def complete(operation: _core.Operation) -> None:
    """Raises the operation's error. However this ends, the operation has ended too."""
    try:
        await watch(operation)
    finally:
        operation.stop()
    operation.check()

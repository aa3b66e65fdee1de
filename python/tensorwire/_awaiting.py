"""Lets coroutines wait for the library's operations."""

import asyncio
import math
import time
import weakref

from tensorwire import _core
from tensorwire._arguments import Timeout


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


def _resolve(future: asyncio.Future[bool], in_time: bool) -> None:
    if not future.done():
        future.set_result(in_time)


def _waiters_of(loop: asyncio.AbstractEventLoop) -> _Waiters:
    waiters = _waiters[loop]() if loop in _waiters else None
    if waiters is None:
        waiters = _Waiters(loop)
        _waiters[loop] = weakref.ref(waiters)
    return waiters


class Sleeper:
    """Where one task sleeps until an operation ends, or another task of its loop wakes it."""

    def __init__(self) -> None:
        self._future: asyncio.Future[bool] | None = None

    def wake(self) -> None:
        if self._future is not None:
            _resolve(self._future, True)

    async def sleep(self, timeout: float | None, *operations: _core.Operation) -> bool:
        """False if the timeout passed first. The operations go on, however this ends."""
        loop = asyncio.get_running_loop()
        waiters = _waiters_of(loop)
        for operation in operations:
            if not operation.watch(waiters.mailbox):
                return True
        future: asyncio.Future[bool] = loop.create_future()
        self._future = future
        for operation in operations:
            waiters.futures[operation.id] = future
        timer = None if timeout is None else loop.call_later(timeout, _resolve, future, False)
        try:
            return await future
        finally:
            self._future = None
            for operation in operations:
                if waiters.futures.get(operation.id) is future:
                    del waiters.futures[operation.id]
            if timer is not None:
                timer.cancel()


async def complete(operation: _core.Operation) -> None:
    """Raises the operation's error. However this ends, the operation has ended too."""
    try:
        await Sleeper().sleep(None, operation)
    finally:
        operation.stop()
    operation.check()


async def complete_transfer(operation: _core.Operation) -> None:
    """As `complete`. Stopping a transfer may take the peer's word, so other tasks run meanwhile."""
    sleeper = Sleeper()
    try:
        await sleeper.sleep(None, operation)
    except asyncio.CancelledError:
        operation.request_stop()
        await sleeper.sleep(None, operation)
        raise
    finally:
        operation.stop()
    operation.check()

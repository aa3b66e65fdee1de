"""Calls that have been started, to wait for later."""

from __future__ import annotations

import abc
import asyncio
import concurrent.futures
import os
from collections.abc import Generator
from typing import Any

from tensorwire import _core
from tensorwire._arguments import Timeout
from tensorwire._awaiting import Countdown, Sleeper
from tensorwire._errors import CancelledError, InvalidArgumentError, TimedOutError

_STILL_UNDER_WAY = "the wait timed out, and the call goes on"


class Work(abc.ABC):
    """A call that is under way, and whose tensors are in use until it is done.

    It may be awaited. The call goes on though its work is dropped.
    """

    @abc.abstractmethod
    def done(self) -> bool:
        """Whether it has ended, well or not."""

    @abc.abstractmethod
    def wait(self, timeout: Timeout = None) -> Any:
        """What the blocking call gives or raises. A timeout or Ctrl-C ends only this wait."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Ask it to stop. For a collective, that fails the group."""

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            yield from self._sleep().__await__()
        return self.wait()

    @abc.abstractmethod
    async def _sleep(self) -> None: ...


class GroupWork(Work):
    def __init__(self, native: _core.GroupWork) -> None:
        self._native = native

    def done(self) -> bool:
        return self._native.done()

    def wait(self, timeout: Timeout = None) -> Any:
        self._native.wait(timeout)
        return self._native.result()

    def cancel(self) -> None:
        self._native.cancel()

    async def _sleep(self) -> None:
        operation = self._native.start_wait()
        try:
            await Sleeper().sleep(None, operation)
        finally:
            operation.stop()


class EndedWork(Work):
    """A send that ended at once."""

    def done(self) -> bool:
        return True

    def wait(self, timeout: Timeout = None) -> None:
        Countdown(timeout)

    def cancel(self) -> None:
        """It is too late."""

    async def _sleep(self) -> None:
        """It never has to."""


class TaskWork(Work):
    """A task of the background loop. It is done only once that has let go of its tensors."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._process = os.getpid()
        self._task: asyncio.Task[Any] | None = None
        self._ended: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._woken: asyncio.Future[Any] | None = None
        self._ended.set_running_or_notify_cancel()

    def follow(self, task: asyncio.Task[Any]) -> None:
        self._task = task
        task.add_done_callback(self._finish)

    def done(self) -> bool:
        return self._ended.done()

    def wait(self, timeout: Timeout = None) -> Any:
        if self._process != os.getpid():
            raise InvalidArgumentError("this Work was inherited by fork, and goes on in the parent")
        if not concurrent.futures.wait([self._ended], Countdown(timeout).left()).done:
            raise TimedOutError(_STILL_UNDER_WAY)
        return self._ended.result()

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    async def _sleep(self) -> None:
        if self._process != os.getpid():
            return
        woken = self._woken
        if woken is None or woken.get_loop() is not asyncio.get_running_loop():
            woken = self._woken = asyncio.wrap_future(self._ended)
            woken.add_done_callback(lambda future: future.exception())
        await asyncio.wait([woken])

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._task = None
        error = CancelledError("the call was cancelled") if task.cancelled() else task.exception()
        if error is None:
            self._ended.set_result(task.result())
        else:
            self._ended.set_exception(error)

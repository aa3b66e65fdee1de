"""Pipes. The calls that move data and block are inherited from the extension, for speed."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensorwire import _core, _process
from tensorwire._arguments import Timeout
from tensorwire._awaiting import Countdown, complete, watch
from tensorwire._errors import Error, TimedOutError

if TYPE_CHECKING:
    from tensorwire._context import Context
    from tensorwire._core import _Bytes, _Tensors

# A thread or another event loop that has the turn to receive cannot wake this loop.
_TURN_POLL_SECONDS = 0.001
_BEHIND_ANOTHER = "timed out behind another call that receives from this pipe"


@dataclass(frozen=True)
class Path:
    """A transport or a channel, as `kind` says. If it is not active, `reason` says why."""

    name: str
    kind: str
    active: bool
    reason: str


@dataclass(frozen=True)
class Stats:
    """A pipe's counters. The last two count the bytes of tensors, by channel."""

    messages_sent: int
    messages_received: int
    queued_messages: int
    queued_bytes: int
    fallbacks: int
    errors: int
    bytes_sent: dict[str, int]
    bytes_received: dict[str, int]


@dataclass
class _Queue:
    """The tasks of one event loop that receive from a pipe."""

    loop: asyncio.AbstractEventLoop
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # The holder and the waiters. The lock looks free between a release and a waiter's wake-up.
    length: int = 0

    @contextlib.asynccontextmanager
    async def front(self, countdown: Countdown) -> AsyncIterator[None]:
        timeout = countdown.left() if self.length else None
        self.length += 1
        try:
            try:
                await asyncio.wait_for(self.lock.acquire(), timeout)
            except asyncio.TimeoutError:
                raise TimedOutError(_BEHIND_ANOTHER) from None
            try:
                yield
            finally:
                self.lock.release()
        finally:
            self.length -= 1


class Pipe(_core.Pipe):
    """An ordered, two-way stream of messages, from `Context.connect` or `Listener.accept`.

    Any thread may make any call. A `with` block closes it, or aborts it after an exception. It
    raises if the close fails, unless the pipe was aborted or a call has raised that error already.
    """

    def __init__(self, handle: _core.PipeHandle, max_message_bytes: int, context: Context) -> None:
        super().__init__(handle, max_message_bytes)
        self._context = context
        self._queue: _Queue | None = None

    def paths(self) -> list[Path]:
        """Every transport and channel: in use by this pipe, or why not."""
        return [Path(*fields) for fields in self._paths()]

    def stats(self) -> Stats:
        """The counters as they are now."""
        return Stats(*self._stats())

    def revoke(self, token: _Bytes, *, timeout: Timeout = None) -> None:
        """Take an exposure back. On return, the peer can neither read nor write it."""
        self._revoke(token, timeout)
        self._forget(token)

    def close(self, *, timeout: Timeout = None) -> None:
        """Deliver what was sent, drop what is unread, and end; or abort after `timeout` (30 s).

        Raises the pipe's error if it has failed.
        """
        left = Countdown(timeout).left()
        try:
            self._close(left)
        finally:
            self._release_exposed()

    def __enter__(self) -> Pipe:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.abort()
        with self._hiding_known_errors():
            self.close()

    async def __aenter__(self) -> Pipe:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.abort()
        with self._hiding_known_errors():
            await self.close_async()

    # The calls that take tensors order a GPU's work at once, while the caller's stream is current.

    def send_async(
        self, tensors: _Tensors = (), metadata: _Bytes = b"", *, timeout: Timeout = None
    ) -> Coroutine[Any, Any, None]:
        """As `send`. Cancelling it fails the pipe if the message has begun to leave."""
        _core.order_gpu_work(tensors)
        return self._run(self._start_send, tensors, metadata, timeout)

    def recv_async(
        self, into: _Tensors | None = None, *, timeout: Timeout = None
    ) -> Coroutine[Any, Any, _core.Message]:
        """As `recv`. If it is cancelled or times out, the next call gets the message.

        With `into`, stopping it during the transfer fails the pipe.
        """
        _core.order_gpu_work(into)
        return self._receive(into, timeout)

    async def _receive(self, into: _Tensors | None, timeout: Timeout) -> _core.Message:
        countdown = Countdown(timeout)
        async with self._turn(countdown) as inbox:
            await _await_next(inbox, countdown)
            if inbox.unclaimed_read() is None:
                left = countdown.left()
                try:
                    # A read into the caller's memory has the deadline itself. Another goes on.
                    read = inbox.start_read(into, left)
                    await watch(read, inbox.transfer_time(left) if into is None else None)
                except BaseException:
                    inbox.leave_read()
                    raise
            else:
                await _await_unclaimed(inbox, countdown)
            return inbox.claim(into)

    async def peek_async(self, *, timeout: Timeout = None) -> _core.Descriptor:
        """As `peek`."""
        countdown = Countdown(timeout)
        async with self._turn(countdown) as inbox:
            return await _await_next(inbox, countdown)

    async def discard_async(self, *, timeout: Timeout = None) -> None:
        """As `discard`."""
        countdown = Countdown(timeout)
        async with self._turn(countdown) as inbox:
            await _await_next(inbox, countdown)
            await _await_unclaimed(inbox, countdown)
            inbox.drop()

    def get_async(
        self,
        token: _Bytes,
        into: _Tensors,
        *,
        offset: int | Sequence[int] = 0,
        timeout: Timeout = None,
    ) -> Coroutine[Any, Any, None]:
        """As `get`."""
        _core.order_gpu_work(into)
        return self._run(self._start_get, token, into, offset, timeout)

    def put_async(
        self,
        token: _Bytes,
        tensors: _Tensors,
        *,
        offset: int | Sequence[int] = 0,
        timeout: Timeout = None,
    ) -> Coroutine[Any, Any, None]:
        """As `put`."""
        _core.order_gpu_work(tensors)
        return self._run(self._start_put, token, tensors, offset, timeout)

    async def revoke_async(self, token: _Bytes, *, timeout: Timeout = None) -> None:
        """As `revoke`."""
        await self._run(self._start_revoke, token, timeout)
        self._forget(token)

    async def close_async(self, *, timeout: Timeout = None) -> None:
        """As `close`."""
        left = Countdown(timeout).left()
        try:
            await self._run(self._start_close, left)
        finally:
            self._release_exposed()

    def _has_unclaimed(self) -> bool:
        return self._inbox.unclaimed_read() is not None

    def _note_unclaimed(self) -> None:
        _process.note_unclaimed(self)

    async def _run(self, start: Callable[..., _core.Operation], *arguments: object) -> None:
        try:
            await complete(start(*arguments))
        except Error as error:
            self._note_error(type(error))
            raise

    @contextlib.contextmanager
    def _hiding_known_errors(self) -> Iterator[None]:
        known = self._end_reported
        try:
            yield
        except Error:
            if not (self._aborted or known):
                raise

    @contextlib.asynccontextmanager
    async def _turn(self, countdown: Countdown) -> AsyncIterator[_core.Inbox]:
        inbox = self._inbox
        inbox.check_process()
        loop = asyncio.get_running_loop()
        queue = self._queue
        if queue is None or queue.loop is not loop:
            queue = self._queue = _Queue(loop)
        async with queue.front(countdown):
            while not inbox.try_take_turn():
                if countdown.left() == 0:
                    raise TimedOutError(_BEHIND_ANOTHER)
                await asyncio.sleep(_TURN_POLL_SECONDS)
            try:
                yield inbox
            except Error as error:
                self._note_error(type(error))
                raise
            finally:
                inbox.end_turn()
                if self._has_unclaimed():
                    self._note_unclaimed()


async def _await_next(inbox: _core.Inbox, countdown: Countdown) -> _core.Descriptor:
    while (descriptor := inbox.next()) is None:
        operation = inbox.start_peek(countdown.left())
        try:
            await complete(operation)
        finally:
            inbox.finish_peek(operation)
    return descriptor


async def _await_unclaimed(inbox: _core.Inbox, countdown: Countdown) -> None:
    if (read := inbox.unclaimed_read()) is not None:
        await watch(read, countdown.left())

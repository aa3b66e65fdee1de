"""Pipes. The calls that move data and block are inherited from the extension, for speed."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tensorwire import _background, _core, _process
from tensorwire._arguments import Timeout
from tensorwire._awaiting import Countdown, complete_transfer
from tensorwire._errors import ClosedError, Error
from tensorwire._receiving import Call, Line, await_message, await_read, take_turn
from tensorwire._work import EndedWork, Work

if TYPE_CHECKING:
    from tensorwire._context import Context
    from tensorwire._core import _Blocks, _Bytes, _Destination, _Tensors, _Tree


_Result = TypeVar("_Result")
# After this many calls that ended at once, a coroutine lets the other tasks run.
_LONGEST_STREAK = 32


def on_streams_of(tensors: _Destination, start: Callable[..., _Result]) -> Callable[..., _Result]:
    """`start`, made to follow the GPU work on these tensors as it stands, whenever it is called."""
    streams = _core.order_gpu_work(tensors)
    if not streams:
        return start

    def start_on_streams(*arguments: object) -> _Result:
        with contextlib.ExitStack() as stack:
            for stream in streams:
                stack.enter_context(sys.modules["torch"].cuda.stream(stream))
            return start(*arguments)

    return start_on_streams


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


@dataclass(frozen=True)
class PendingCall:
    """One of the library's calls that has not ended, and its `age` in seconds.

    `kind` is the library's name: "write" for a send, and "read_descriptor" and then "read" for a
    receive. `state` says what it is doing or waiting for, such as "awaiting_peer".
    """

    kind: str
    state: str
    age: float
    bytes_done: int
    bytes_total: int


class Pipe(_core.Pipe):
    """An ordered, two-way stream of messages, from `Context.connect` or `Listener.accept`.

    Any thread may make any call. A `with` block closes it, or aborts it after an exception. It
    raises if the close fails, unless the pipe was aborted or a call has raised that error already.
    """

    def __init__(self, handle: _core.PipeHandle, max_message_bytes: int, context: Context) -> None:
        super().__init__(handle, max_message_bytes)
        self._context = context
        self._line: Line | None = None
        self._reserved_line: Line | None = None
        self._streak = 0

    def paths(self) -> list[Path]:
        """Every transport and channel: in use by this pipe, or why not."""
        return [Path(*fields) for fields in self._paths()]

    def stats(self) -> Stats:
        """The counters as they are now."""
        return Stats(*self._stats())

    def pending(self) -> list[PendingCall]:
        """The calls that have not ended, oldest first: what each waits for, and how far it is."""
        return [PendingCall(*fields) for fields in self._pending()]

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

    def __iter__(self) -> Iterator[_core.Message]:
        """The messages, until the peer closes the pipe. Any other end is raised."""
        with contextlib.suppress(ClosedError):
            while True:
                yield self.recv()

    async def __aiter__(self) -> AsyncIterator[_core.Message]:
        with contextlib.suppress(ClosedError):
            while True:
                yield await self.recv_async()

    def __repr__(self) -> str:
        if (error := self.error) is not None:
            state = f"ended: {error.code}"
        else:
            state = "by " + ", ".join(path.name for path in self.paths() if path.active)
        return f"<tensorwire.Pipe to {self.peer_name!r} at {self.peer_address}, {state}>"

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

    # The calls that take tensors note the caller's streams at once, while they are current.

    def isend(
        self, tensors: _Tree = (), metadata: _Bytes = b"", *, timeout: Timeout = None
    ) -> Work:
        """Start a `send`, and return at once."""
        if (operation := self._start_send(tensors, metadata, timeout)) is None:
            return EndedWork()
        return _background.start(self._run(lambda: operation), then=operation.stop)

    def irecv(self, into: _Tree = None, *, device: object = None, timeout: Timeout = None) -> Work:
        """Start a `recv`, and return at once. It goes ahead of every other kind of receive that
        has yet to get its turn."""
        start_read = on_streams_of(into, self._inbox.start_read)
        call = Call(receives=True, into=_core.destination(into, device), reserved=True)
        countdown = Countdown(timeout)
        self._inbox.reserve_turns(1)
        return _background.start(
            self._receive_in_turn(call, start_read, countdown),
            then=lambda: self._inbox.reserve_turns(-1),
        )

    def send_async(
        self, tensors: _Tree = (), metadata: _Bytes = b"", *, timeout: Timeout = None
    ) -> Coroutine[Any, Any, None]:
        """As `send`. Cancelling it withdraws the message, unless the peer has it already."""
        return self._run(on_streams_of(tensors, self._start_send), tensors, metadata, timeout)

    def recv_async(
        self, into: _Tree = None, *, device: object = None, timeout: Timeout = None
    ) -> Coroutine[Any, Any, _core.Message]:
        """As `recv`. If it is cancelled or times out, the next call gets the message.

        With `into`, stopping it during the transfer drops the message. Calls that are pending
        together get their messages in order, and the transfers overlap.
        """
        start_read = on_streams_of(into, self._inbox.start_read)
        return self._receive(_core.destination(into, device), start_read, timeout)

    async def _receive(
        self, into: _Destination, start_read: Callable[..., None], timeout: Timeout
    ) -> _core.Message:
        countdown = Countdown(timeout)
        tried = self._streak < _LONGEST_STREAK and not self._line
        if tried and (message := self._recv_at_once(into, Call.count == 0)) is not None:
            self._streak += 1
            return message
        call = Call(receives=True, into=into)
        return await self._receive_in_turn(call, start_read, countdown, tried)

    async def _receive_in_turn(
        self, call: Call, start_read: Callable[..., None], countdown: Countdown, tried: bool = False
    ) -> _core.Message:
        into = call.into
        is_fresh = into is None or isinstance(into, _core.Fresh)
        async with self._turn(call, countdown) as (inbox, line):
            streak, self._streak = self._streak, 0
            if streak >= _LONGEST_STREAK:
                await asyncio.sleep(0)
            if not tried and (message := inbox.receive_at_once(into, Call.count == 1)) is not None:
                return message
            while True:
                await await_message(inbox, countdown)
                left = countdown.left()
                try:
                    if inbox.first_read() is None:
                        start_read(into, left)
                        # A read into the caller's memory has the deadline itself. Another goes on.
                        left = inbox.transfer_time(left) if is_fresh else None
                    await await_read(inbox, line, left)
                except BaseException:
                    inbox.leave_read()
                    raise
                if (message := inbox.claim(into)) is not None:
                    return message

    async def peek_async(self, *, timeout: Timeout = None) -> _core.Descriptor:
        """As `peek`."""
        countdown = Countdown(timeout)
        async with self._turn(Call(), countdown) as (inbox, _):
            await await_message(inbox, countdown)
            return inbox.show()

    async def discard_async(self, *, timeout: Timeout = None) -> None:
        """As `discard`."""
        countdown = Countdown(timeout)
        async with self._turn(Call(), countdown) as (inbox, line):
            await await_message(inbox, countdown)
            await await_read(inbox, line, countdown.left())
            inbox.drop()

    def get_async(
        self,
        token: _Bytes,
        into: _Tensors,
        *,
        offset: int | Sequence[int] = 0,
        blocks: _Blocks | None = None,
        block_bytes: int | None = None,
        timeout: Timeout = None,
    ) -> Coroutine[Any, Any, None]:
        """As `get`."""
        return self._run(
            on_streams_of(into, self._start_get), token, into, offset, blocks, block_bytes, timeout
        )

    def put_async(
        self,
        token: _Bytes,
        tensors: _Tensors,
        *,
        offset: int | Sequence[int] = 0,
        blocks: _Blocks | None = None,
        block_bytes: int | None = None,
        timeout: Timeout = None,
    ) -> Coroutine[Any, Any, None]:
        """As `put`."""
        return self._run(
            on_streams_of(tensors, self._start_put),
            token,
            tensors,
            offset,
            blocks,
            block_bytes,
            timeout,
        )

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
        return self._inbox.first_read() is not None

    def _note_unclaimed(self) -> None:
        _process.note_unclaimed(self)

    async def _run(self, start: Callable[..., _core.Operation | None], *arguments: object) -> None:
        try:
            if (operation := start(*arguments)) is not None:
                await complete_transfer(operation)
            elif self._streak < _LONGEST_STREAK:
                self._streak += 1
            else:
                self._streak = 0
                await asyncio.sleep(0)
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
    async def _turn(
        self, call: Call, countdown: Countdown
    ) -> AsyncIterator[tuple[_core.Inbox, Line]]:
        inbox = self._inbox
        inbox.check_process()
        loop = asyncio.get_running_loop()
        line = self._reserved_line if call.reserved else self._line
        if line is None or line.loop is not loop:
            line = Line(loop)
            setattr(self, "_reserved_line" if call.reserved else "_line", line)
        line.join(call)
        try:
            await take_turn(inbox, line, call, countdown)
            try:
                yield inbox, line
            except Error as error:
                self._note_error(type(error))
                raise
            finally:
                inbox.end_turn()
                if self._has_unclaimed():
                    self._note_unclaimed()
        finally:
            line.leave(call)

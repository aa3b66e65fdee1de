"""Contexts and listeners."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import math
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

from tensorwire import _arguments, _core, _log, _process
from tensorwire._arguments import Address, Addresses, Names, Timeout
from tensorwire._awaiting import complete
from tensorwire._errors import CancelledError, ClosedError, InvalidArgumentError
from tensorwire._pipe import Path, Pipe

if TYPE_CHECKING:
    from tensorwire._core import _TensorLike


class Context:
    """Owns a thread, and the listeners, pipes and regions made from it.

    An option that is left out is taken from its TENSORWIRE_ environment variable.

    Args:
        name: What peers call it in their errors. By default, "HOST:PID".
        transports: The only transports to use, such as "shm,tcp" or ["shm", "tcp"].
        channels: The only channels to use, such as "inline,stream".
        secret: With one, a pipe connects only if both ends have the same.
        peer_timeout: The seconds of silence after which a peer is lost: 30, or 0 for never.
        lanes: How many TCP connections a large tensor is striped over.
        encrypt: Whether to run TLS 1.3 under the secret. If either end asks, both do.
        workers: The most threads that move the bytes of those connections.
        log_level: The least that is logged, as for `logging`. By default, the logger's.
        rdma_devices: The only devices or ports to use. The other `rdma_` options are numbers.
        max_message_bytes: The most that `recv` allocates for one message.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        transports: Names = None,
        channels: Names = None,
        secret: str | bytes | None = None,
        peer_timeout: Timeout = None,
        lanes: int | None = None,
        encrypt: bool | None = None,
        workers: int | None = None,
        log_level: int | str | None = None,
        rdma_devices: Names = None,
        rdma_gid_index: int | None = None,
        rdma_traffic_class: int | None = None,
        rdma_pkey: int | None = None,
        rdma_service_level: int | None = None,
        rdma_timeout: int | None = None,
        rdma_queue_pairs: int | None = None,
        max_message_bytes: int = 8 << 30,
    ) -> None:
        seconds = _core.seconds(peer_timeout, "peer_timeout")
        if seconds is not None and not 0 <= seconds < _arguments.MAX_SIZE / 1000:
            raise InvalidArgumentError(f"peer_timeout is {peer_timeout}; give seconds, or 0")
        self._max_message_bytes = _arguments.size("max_message_bytes", max_message_bytes)
        self._native = _core.Context(
            _arguments.text("name", name or None),
            _arguments.names("transports", transports or None),
            _arguments.names("channels", channels or None),
            _arguments.text("secret", secret or None),
            None if seconds is None else math.ceil(seconds * 1000),
            _log.library_level(log_level),
            _process.log_mailbox(),
            _arguments.setting("lanes", lanes),
            None if encrypt is None else bool(_arguments.setting("encrypt", encrypt)),
            _arguments.setting("workers", workers),
            _arguments.names("rdma_devices", rdma_devices or None),
            [
                _arguments.setting("rdma_gid_index", rdma_gid_index),
                _arguments.setting("rdma_traffic_class", rdma_traffic_class),
                _arguments.setting("rdma_pkey", rdma_pkey),
                _arguments.setting("rdma_service_level", rdma_service_level),
                _arguments.setting("rdma_timeout", rdma_timeout),
                _arguments.setting("rdma_queue_pairs", rdma_queue_pairs),
            ],
        )
        _process.close_at_exit(self)

    def listen(self, address: Address) -> Listener:
        """Listen on "HOST:PORT", "[IPV6]:PORT", "unix:PATH", a (host, port) or a socket's Path.

        The host "*" means every address, and port 0 picks a free one.
        """
        return Listener(self._native.listen(_arguments.address(address)), self)

    def connect(self, address: Addresses, *, timeout: Timeout = None) -> Pipe:
        """Connect to a listener. With a timeout, try until then; without one, try once."""
        pipe = self._adopt(self._native.connect(_arguments.address(address), timeout))
        try:
            pipe._wait_connected()
        except BaseException:
            pipe.abort()
            raise
        return pipe

    async def connect_async(self, address: Addresses, *, timeout: Timeout = None) -> Pipe:
        """As `connect`."""
        pipe = self._adopt(self._native.connect(_arguments.address(address), timeout))
        try:
            await complete(pipe._start_connect())
        except BaseException:
            pipe.abort()
            raise
        return pipe

    def allocate(
        self, nbytes: int, *, device: object = "cpu", mappable: bool = False
    ) -> _core.Region:
        """Make a region of zeroed bytes, on "cpu" or "cuda:N", that peers on this host can map.

        On a GPU, their gets take one copy only if it is `mappable`, as for `register`.
        """
        gpu = _arguments.gpu_of(device)
        return self._native.allocate(_arguments.size("nbytes", nbytes), gpu, bool(mappable))

    def register(self, tensor: _TensorLike, *, mappable: bool = False) -> _core.Region:
        """Make a region of a contiguous tensor's memory, which the region keeps alive.

        With `mappable`, peers on this host copy straight out of a GPU's memory. They can then read
        and write all of the allocation that it lies in, which other tensors may share.
        """
        return self._native.register(tensor, bool(mappable))

    def paths(self) -> list[Path]:
        """Every transport and channel: available on this host, or why not."""
        return [Path(*fields) for fields in self._native.paths()]

    def metrics(self) -> str:
        """Its counters and gauges, in Prometheus's text format."""
        return self._native.metrics()

    def close(self) -> None:
        """Close every listener and pipe, and abort the pipes that have not closed in 100 ms."""
        self._native.close()

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Context:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        return f"<tensorwire.Context {self._native.name()!r}>"

    def _adopt(self, handle: _core.PipeHandle) -> Pipe:
        return Pipe(handle, self._max_message_bytes, self)


class Listener:
    """Accepts pipes on one address. It comes from `Context.listen`."""

    def __init__(self, native: _core.Listener, context: Context) -> None:
        self._native = native
        self._context = context
        # Pipes that arrived just as their `accept_async` was cancelled.
        self._unclaimed: collections.deque[_core.PipeHandle] = collections.deque()

    @property
    def address(self) -> str:
        """What to give `Context.connect`, with the real port."""
        return self._native.address()

    @property
    def addresses(self) -> list[str]:
        """For a wildcard, each of this host's addresses. `connect` takes the list."""
        return self._native.addresses()

    def accept(self, *, timeout: Timeout = None) -> Pipe:
        """Wait for the next peer."""
        return self._context._adopt(self._claim() or self._native.accept(timeout))

    async def accept_async(self, *, timeout: Timeout = None) -> Pipe:
        """As `accept`. Cancelling it loses no peer."""
        while (handle := self._claim()) is None:
            operation = self._native.start_accept(timeout)
            try:
                await complete(operation)
            finally:
                if operation.succeeded():
                    self._unclaimed.append(self._native.accepted(operation))
                    _process.note_unclaimed(self)
        return self._context._adopt(handle)

    def close(self) -> None:
        """Stop listening. Pipes that were accepted go on."""
        self._native.close()
        self._unclaimed.clear()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Listener:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Pipe]:
        """The peers as they come, until the listener is closed."""
        with contextlib.suppress(ClosedError, CancelledError):
            while True:
                yield self.accept()

    async def __aiter__(self) -> AsyncIterator[Pipe]:
        with contextlib.suppress(ClosedError, CancelledError):
            while True:
                yield await self.accept_async()

    def __repr__(self) -> str:
        return f"<tensorwire.Listener on {self.address}>"

    def _has_unclaimed(self) -> bool:
        return bool(self._unclaimed)

    def _claim(self) -> _core.PipeHandle | None:
        try:
            return self._unclaimed.popleft()
        except IndexError:
            return None

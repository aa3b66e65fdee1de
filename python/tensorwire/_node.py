"""Nodes: named peers that find each other's pipes."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from tensorwire import _arguments, _core, _tree
from tensorwire._arguments import Address, Addresses, Timeout
from tensorwire._awaiting import Countdown, complete, complete_transfer
from tensorwire._context import Context
from tensorwire._pipe import Pipe, on_streams_of

if TYPE_CHECKING:
    from tensorwire._core import _Bytes, _Tree


def _ticket_of(given: _Bytes) -> bytes:
    try:
        return bytes(memoryview(given))
    except TypeError:
        raise _arguments.wrong_type("ticket", "the bytes that `publish` gave", given) from None


class Node:
    """One of many named peers. It accepts in the background, and dials a peer on first use.

    Args:
        listen: As for `Context.listen`.
        name: What its peers call it. By default, the context's name.
    """

    def __init__(
        self, context: Context, *, listen: Address = "127.0.0.1:0", name: str | None = None
    ) -> None:
        self._context = context
        self._native = _core.Node(
            context._native, _arguments.text("name", name), _arguments.address(listen)
        )
        self._lock = threading.Lock()
        self._pipes: dict[str, Pipe] = {}

    @property
    def name(self) -> str:
        """What its peers call it."""
        return self._native.name()

    @property
    def address(self) -> str:
        """What to give another node's `add_peer`."""
        return self._native.address()

    def add_peer(self, name: str, address: Addresses) -> None:
        """Note where a peer listens. It is dialled when it is first needed."""
        self._native.add_peer(_arguments.text("name", name), _arguments.address(address))

    def peers(self) -> list[str]:
        """The names of those that were added, and of those that have dialled this node."""
        return self._native.peers()

    def pipe(self, peer: str, *, timeout: Timeout = None) -> Pipe:
        """The one pipe to a peer; or a new one, if that has ended.

        A peer whose address is unknown is waited for. With a timeout, one that does not answer is
        tried until then; without one, it is tried once.
        """
        if (pipe := self._open_pipe(peer)) is not None:
            return pipe
        operation = self._native.start_pipe(_arguments.text("peer", peer), timeout)
        operation.wait()
        operation.check()
        return self._adopt(peer, operation)

    async def pipe_async(self, peer: str, *, timeout: Timeout = None) -> Pipe:
        """As `pipe`."""
        if (pipe := self._open_pipe(peer)) is not None:
            return pipe
        operation = self._native.start_pipe(_arguments.text("peer", peer), timeout)
        await complete(operation)
        return self._adopt(peer, operation)

    def publish(self, tree: _Tree) -> bytes:
        """Give a ticket, by which any node can fetch a tensor or a tree with no call here.

        The tensors are held, and not copied. Do not change them until `withdraw`.
        """
        return self._native.publish(tree)

    def withdraw(self, ticket: _Bytes) -> None:
        """End a ticket. Each fetch has had the tensors whole, or raises `RevokedError`."""
        self._native.withdraw(_ticket_of(ticket))

    async def withdraw_async(self, ticket: _Bytes) -> None:
        """As `withdraw`."""
        await asyncio.to_thread(self.withdraw, ticket)

    def fetch(
        self,
        ticket: _Bytes,
        into: _Tree = None,
        *,
        framework: object = None,
        device: object = None,
        timeout: Timeout = None,
    ) -> Any:
        """What was published. The arguments are those of `Pipe.recv` and `Message.tree`.

        After a failure, `into` may hold anything.
        """
        countdown, target = Countdown(timeout), _core.destination(into, device)
        _tree.converter(framework)
        fetch = self._native.new_fetch()
        fetch.begin(_ticket_of(ticket), countdown.left())
        fetch.read(target, self._context._max_message_bytes, countdown.left())
        return fetch.finish().tree(framework)

    def fetch_async(
        self,
        ticket: _Bytes,
        into: _Tree = None,
        *,
        framework: object = None,
        device: object = None,
        timeout: Timeout = None,
    ) -> Coroutine[Any, Any, Any]:
        """As `fetch`."""
        target, fetch = _core.destination(into, device), self._native.new_fetch()
        _tree.converter(framework)
        start_read = on_streams_of(target, fetch.start_read)

        async def run() -> Any:
            countdown, limit = Countdown(timeout), self._context._max_message_bytes
            await complete(fetch.start_begin(_ticket_of(ticket), countdown.left()))
            await complete_transfer(start_read(target, limit, countdown.left()))
            return fetch.finish().tree(framework)

        return run()

    def close(self) -> None:
        """Stop listening, withdraw every ticket, and start to close every pipe."""
        self._native.close()
        self._pipes.clear()

    def __enter__(self) -> Node:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Node:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        return f"<tensorwire.Node {self.name!r} on {self.address}>"

    def _open_pipe(self, peer: str) -> Pipe | None:
        pipe = self._pipes.get(peer)
        return None if pipe is None or pipe.closed else pipe

    def _adopt(self, peer: str, operation: _core.Operation) -> Pipe:
        """A pipe's receivers must all go through one object, to take turns."""
        with self._lock:
            if (pipe := self._open_pipe(peer)) is None:
                pipe = self._context._adopt(_core.Listener.accepted(operation))
                self._pipes[peer] = pipe
            return pipe

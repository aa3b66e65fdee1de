"""Nodes: named peers that find each other's pipes."""

from __future__ import annotations

import threading

from tensorwire import _arguments, _core
from tensorwire._arguments import Address, Addresses, Timeout
from tensorwire._awaiting import complete
from tensorwire._context import Context
from tensorwire._pipe import Pipe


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

    def close(self) -> None:
        """Stop listening, and start to close every pipe."""
        self._native.close()
        self._pipes.clear()

    def __enter__(self) -> Node:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

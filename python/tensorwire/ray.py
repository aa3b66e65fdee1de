"""A Ray Direct Transport on tickets.

Call `register()` before defining the actors' classes, and mark a method with
`@ray.method(tensor_transport="tensorwire")`. Its PyTorch tensors then skip the object store.
"""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

from tensorwire import _background
from tensorwire._arguments import MAX_SIZE
from tensorwire._context import Context
from tensorwire._errors import Error, InvalidArgumentError
from tensorwire._node import Node
from tensorwire._work import Work

__all__ = ["register"]

_NAME = "TENSORWIRE"


@dataclass(eq=False)
class _Published(TensorTransportMetadata):  # type: ignore[misc, unused-ignore]
    ticket: bytes = field(default=b"", repr=False)
    needs_gradient: list[bool] = field(default_factory=list)
    # The fetch raises it. Ray would never free an object for which it was given no metadata.
    refusal: str = ""


@dataclass
class _Request(FetchRequest):  # type: ignore[misc, unused-ignore]
    work: Work
    published: _Published
    targets: list[Any] | None

    def __del__(self) -> None:
        self.work.cancel()

    def give_up(self) -> None:
        """On return, the targets are their owner's again."""
        self.work.cancel()
        with contextlib.suppress(Error):
            self.work.wait()


class _Transport(TensorTransportManager):  # type: ignore[misc, unused-ignore]
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._node: Node | None = None
        # Both by object. A task that Ray retries publishes its result again.
        self._tickets: dict[str, list[bytes]] = {}
        self._fetches: dict[str, list[Work]] = {}

    def _own_node(self) -> Node:
        with self._lock:
            if self._node is None:
                address = (ray.util.get_node_ip_address(), 0)
                self._node = Node(Context(max_message_bytes=MAX_SIZE), listen=address)
            return self._node

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, _actor: Any) -> bool:
        return True

    def get_communicator_metadata(self, *_: Any, **__: Any) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Published:
        kinds = {tensor.device.type for tensor in rdt_object}
        layouts = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        if not rdt_object:
            return _Published(layouts)
        try:
            if len(kinds) > 1:
                raise InvalidArgumentError(
                    "an object's tensors must all be on the host, or all on GPUs"
                )
            ticket = self._own_node().publish(
                [one.resolve_conj().resolve_neg() for one in rdt_object]
            )
        except ValueError as error:
            return _Published(layouts, "cpu", refusal=str(error))
        with self._lock:
            self._tickets.setdefault(obj_id, []).append(ticket)
        return _Published(layouts, kinds.pop(), ticket, [one.requires_grad for one in rdt_object])

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        _communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> FetchRequest:
        published: _Published = tensor_transport_metadata
        if published.refusal:
            raise InvalidArgumentError(
                f"the result cannot cross by tensorwire: {published.refusal}"
            )
        if not published.ticket:
            return FetchRequest(obj_id, [])
        on_gpu = published.tensor_device == "cuda" and not target_buffers
        fetch = self._own_node().fetch_async(
            published.ticket,
            target_buffers or None,
            framework="torch",
            device=f"cuda:{torch.cuda.current_device()}" if on_gpu else None,
        )

        def forget() -> None:
            with self._lock:
                self._fetches[obj_id].remove(work)
                if not self._fetches[obj_id]:
                    del self._fetches[obj_id]

        with self._lock:
            work = _background.start(fetch, then=forget)
            self._fetches.setdefault(obj_id, []).append(work)
        return _Request(obj_id, [], work, published, target_buffers)

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        if not isinstance(fetch_request, _Request):
            return []
        work, published = fetch_request.work, fetch_request.published
        try:
            tensors = work.wait(None if timeout < 0 else timeout)
        except BaseException:
            fetch_request.give_up()
            raise
        # DLPack calls some of PyTorch's narrow types bytes.
        return fetch_request.targets or [
            tensor.view(dtype).requires_grad_(flag)
            for tensor, (_, dtype), flag in zip(
                tensors, published.tensor_meta, published.needs_gradient, strict=True
            )
        ]

    def recv_multiple_tensors(self, *arguments: Any, **keywords: Any) -> list[Any]:
        return self.wait_fetch_complete(self.fetch_multiple_tensors(*arguments, **keywords))

    def send_multiple_tensors(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("the receiver fetches by itself, so there is nothing to send")

    def garbage_collect(self, obj_id: str, *_: Any, **__: Any) -> None:
        with self._lock:
            tickets = self._tickets.pop(obj_id, [])
        for ticket in tickets:
            self._own_node().withdraw(ticket)

    def abort_transport(self, obj_id: str, *_: Any, **__: Any) -> None:
        with self._lock:
            for work in self._fetches.get(obj_id, ()):
                work.cancel()


def register() -> None:
    """Make "tensorwire" one of Ray's tensor transports. Calling it again does nothing."""
    # That is its one `ValueError`, and Ray itself registers it in some actors.
    with contextlib.suppress(ValueError):
        register_tensor_transport(_NAME, ["cpu", "cuda"], _Transport, torch.Tensor)

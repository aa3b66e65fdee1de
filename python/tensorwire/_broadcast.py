"""The broadcast of a tree, whose shape only the root need know."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from tensorwire import _arguments, _copies, _core
from tensorwire._errors import ProtocolError

# Broadcasts tensors in place.
Spread = Callable[[Any], object]
# As much as a message's descriptor.
_MAX_LAYOUT_BYTES = 64 << 20


def _untied(tensors: list[_core.Tensor], ties: list[int | None]) -> list[_core.Tensor]:
    return [tensor for tensor, tie in zip(tensors, ties, strict=True) if tie is None]


def prepare(tree: object) -> Callable[[Spread], None]:
    """The root's part. What is wrong with the tree is raised before anything has been called."""
    tensors, ties = _core.lend_tree(tree)
    layouts = [
        (tensor.name, tensor.dtype, tensor.shape, tensor.nbytes, tie)
        for tensor, tie in zip(tensors, ties, strict=True)
    ]
    text = json.dumps(layouts).encode()

    def send(spread: Spread) -> None:
        spread(len(text).to_bytes(8, "little"))
        spread(text)
        spread(_untied(tensors, ties))

    return send


def receive(spread: Spread, into: Any, max_bytes: int) -> _core.Message:
    length = bytearray(8)
    spread(length)
    if (size := int.from_bytes(length, "little")) > _MAX_LAYOUT_BYTES:
        raise ProtocolError(f"the root's tree takes {size} bytes to describe")
    text = bytearray(size)
    spread(text)
    try:
        layouts = [
            (_arguments.text("name", name), str(dtype), list(map(int, shape)), int(nbytes), tie)
            for name, dtype, shape, nbytes, tie in json.loads(text)
        ]
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise ProtocolError("the root's description of its tree is malformed") from None
    tensors = _core.room_for(layouts, into, max_bytes)
    ties = [layout[-1] for layout in layouts]
    spread(_untied(tensors, ties))
    for tensor, tie in zip(tensors, ties, strict=True):
        if tie is not None and not _core.is_same_memory(tensor, tensors[tie]):
            _copies.copy_bytes(tensor, tensors[tie])
    return _core.message_of(tensors)

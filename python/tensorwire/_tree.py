"""Trees: nested dicts, lists and tuples of tensors and plain values, with no pickle.

docs/wire-format.md has the encoding.
"""

from __future__ import annotations

import base64
import importlib
import json
import math
from collections.abc import Callable, Mapping, ValuesView
from typing import TYPE_CHECKING, Any

from tensorwire._errors import InvalidArgumentError, ProtocolError

if TYPE_CHECKING:
    from tensorwire._core import Tensor

STRUCTURE_NAME = "tensorwire/tree"
MAX_DEPTH = 64
MAX_STRUCTURE_BYTES = 16 << 20


def _is_key(key: object) -> bool:
    """A peer could choose wider numbers, or tuples, whose hashes all collide."""
    return key is None or isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**64)


class _Flattener:
    """With `tensors_only`, its structure is of no use. Bytes are tensors if `flat`."""

    def __init__(self, *, tensors_only: bool = False, flat: bool = False) -> None:
        self.leaves: dict[str, Any] = {}
        self.values: list[str] = []
        self._tensors_only = tensors_only
        self._plain = (int, float, str) if flat else (int, float, str, bytes)
        self._nodes = 0

    def visit(self, node: Any, path: str, depth: int) -> Any:
        self._nodes += 1
        if depth > MAX_DEPTH or self._nodes > MAX_STRUCTURE_BYTES // 2:
            raise InvalidArgumentError(
                f"the tree is past its limit of {MAX_DEPTH} levels or {MAX_STRUCTURE_BYTES} bytes "
                f"of structure, or contains itself, at {path[:200]!r}"
            )
        if isinstance(node, Mapping):
            return {"dict": [self._item(key, node[key], path, depth) for key in node]}
        if isinstance(node, list | tuple | ValuesView):
            items = [self.visit(one, f"{path}/{at}", depth + 1) for at, one in enumerate(node)]
            return {"tuple": items} if isinstance(node, tuple) else items
        if node is None or isinstance(node, self._plain):
            self.values.append(path)
            return None if self._tensors_only else self._value(node, path)
        # The key 1 and the key "1" have one path.
        while path in self.leaves:
            path += "~2"
        self.leaves[path] = node
        return {"tensor": len(self.leaves) - 1}

    def _item(self, key: Any, value: Any, path: str, depth: int) -> list[Any]:
        if not _is_key(key):
            raise TypeError(
                f"the dict at {path!r} has a key of type {type(key).__name__}; a key must be a "
                "str, an integer of 64 bits or None"
            )
        step = str(key).replace("~", "~0").replace("/", "~1")
        return [key, self.visit(value, f"{path}/{step}", depth + 1)]

    @staticmethod
    def _value(value: Any, path: str) -> Any:
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(float(value))}
        if isinstance(value, int) and value.bit_length() > 2048:
            raise InvalidArgumentError(f"the integer at {path!r} has more than 2048 bits")
        return value


def flatten(tree: object, flat: bool = False) -> dict[str, Any]:
    """The tensors of its message, by name."""
    flattener = _Flattener(flat=flat)
    structure = json.dumps(flattener.visit(tree, "", 0), separators=(",", ":")).encode()
    if len(structure) > MAX_STRUCTURE_BYTES:
        raise InvalidArgumentError(
            f"the tree's structure and plain values take {len(structure)} bytes, and the limit is "
            f"{MAX_STRUCTURE_BYTES}; send long ones as arrays"
        )
    return {**flattener.leaves, STRUCTURE_NAME: structure}


def only_tensors(tree: object) -> dict[str, Any]:
    """Its tensors by path, for a call that works in place."""
    flattener = _Flattener(tensors_only=True)
    flattener.visit(tree, "", 0)
    if flattener.values:
        raise TypeError(f"this call takes only tensors, and {flattener.values[0]!r} is not one")
    return flattener.leaves


def by_path(into: object) -> dict[Any, Any]:
    """Its tensors by path. The keys of a flat dict may be paths already."""
    flattener = _Flattener(tensors_only=True)
    flattener.visit(into, "", 0)
    return {**into, **flattener.leaves} if isinstance(into, Mapping) else flattener.leaves


def converter(framework: object) -> Callable[[Tensor], Any]:
    """What makes a framework's view of a tensor. Its name will do, or its module."""
    if framework is None:
        return lambda tensor: tensor
    name = str(getattr(framework, "__name__", framework)).strip().lower()
    if name in ("torch", "pytorch", "pt"):
        convert: Callable[[Tensor], Any] = importlib.import_module("torch").from_dlpack
    elif name in ("numpy", "np"):
        convert = importlib.import_module("numpy").asarray
    else:
        raise InvalidArgumentError(f"there is no framework {framework!r}; give 'torch' or 'numpy'")

    def convert_by_name(tensor: Tensor) -> Any:
        try:
            return convert(tensor)
        except (TypeError, BufferError, RuntimeError) as error:
            raise TypeError(f"tensor {tensor.name!r}: {error}") from None

    return convert_by_name


def _short_integer(digits: str) -> int:
    """The time that a conversion takes grows as the square of its length."""
    if len(digits) > 620:
        raise ValueError("an integer is too long")
    return int(digits)


def _build(node: Any, leaves: list[Any], depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError(f"it has more than {MAX_DEPTH} levels")
    if isinstance(node, list):
        return [_build(one, leaves, depth + 1) for one in node]
    if not isinstance(node, dict):
        return node
    [(tag, content)] = node.items()
    if tag == "tensor" and type(content) is int and content >= 0:
        return leaves[content]
    if tag == "tuple" and isinstance(content, list):
        return tuple(_build(content, leaves, depth))
    if tag == "dict" and all(isinstance(pair, list) and _is_key(pair[0]) for pair in content):
        return {key: _build(value, leaves, depth + 1) for key, value in content}
    if tag == "bytes":
        return base64.b64decode(content, validate=True)
    if tag == "float" and content in ("nan", "inf", "-inf"):
        return float(content)
    raise ValueError("it has a node of no known kind")


def parse(structure: bytes, leaves: list[Any]) -> Any:
    """For a peer's bytes."""
    try:
        return _build(json.loads(structure.decode(), parse_int=_short_integer), leaves, 0)
    except (ValueError, TypeError, IndexError, RecursionError) as error:
        raise ProtocolError(f"the message's tree is malformed: {str(error)[:200]!r}") from None


def rebuild(tensors: list[Tensor], structure: Tensor | None, framework: object) -> Any:
    leaves = list(map(converter(framework), tensors))
    if structure is None:
        named = dict(zip((tensor.name for tensor in tensors), leaves, strict=True))
        return named if len(named) == len(leaves) and any(named) else leaves
    if structure.nbytes > MAX_STRUCTURE_BYTES or structure.device != "cpu":
        raise ProtocolError(f"the message's tree is past the limit of {MAX_STRUCTURE_BYTES} bytes")
    return parse(b"".join([structure]), leaves)

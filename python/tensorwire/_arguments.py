"""Turns arguments, in the forms that people give them, into those that the library takes."""

import numbers
import operator
import os
import re
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

from tensorwire._errors import InvalidArgumentError, InvalidDeviceError

Timeout: TypeAlias = float | timedelta | None
Address: TypeAlias = str | os.PathLike[str] | tuple[str, int]
Addresses: TypeAlias = Address | Sequence[Address]
Names: TypeAlias = str | Iterable[str] | None

MAX_SIZE = 2**63 - 1


def wrong_type(argument: str, wanted: str, given: object) -> TypeError:
    return TypeError(f"`{argument}` must be {wanted}, not {type(given).__name__}")


def text(argument: str, given: object) -> bytes:
    """Bytes that are not UTF-8 stay as they are, as in a file's name."""
    if given is None or isinstance(given, bytes):
        return given or b""
    if not isinstance(given, str):
        raise wrong_type(argument, "a str", given)
    return given.encode(errors="surrogateescape")


def names(argument: str, given: Names) -> bytes:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return b",".join(text(argument, name) for name in given)
    return text(argument, given)


def address(given: object) -> bytes:
    if isinstance(given, os.PathLike):
        path = os.fsencode(given)
        return path if path.startswith(b"unix:") else b"unix:" + path
    if isinstance(given, str | bytes):
        return text("address", given)
    if not isinstance(given, list | tuple):
        raise wrong_type("address", 'a str such as "HOST:PORT", a (host, port) or a Path', given)
    if not _is_host_and_port(given):
        return b",".join(map(address, given))
    # As for a socket, no host means every address, and IPv6 may have a flow and a scope too.
    host = str(given[0]).strip().strip("[]") or "*"
    scope = f"%{given[3]}" if len(given) == 4 and given[3] and "%" not in host else ""
    return text("address", f"[{host}{scope}]:{given[1]}" if ":" in host else f"{host}:{given[1]}")


def _is_host_and_port(items: Sequence[Any]) -> bool:
    return len(items) in (2, 4) and re.fullmatch(r"\s*-?\d+\s*", str(items[1])) is not None


def size(argument: str, given: Any) -> int:
    """A count of bytes. A float will do if it is whole, as 1e9 is."""
    if isinstance(given, numbers.Real) and not isinstance(given, numbers.Integral):
        count = int(float(given)) if float(given).is_integer() else -1
    elif hasattr(given, "__index__"):
        count = operator.index(given)
    else:
        raise wrong_type(argument, "a count of bytes", given)
    if not 0 <= count <= MAX_SIZE:
        raise InvalidArgumentError(f"{argument} is {given}, which is not a count of bytes")
    return count


def setting(argument: str, given: Any) -> int | None:
    """An option's number, whose range the library checks. It may be text, such as "0x8001"."""
    if given is None:
        return None
    if not isinstance(given, str) and not hasattr(given, "__index__"):
        raise wrong_type(argument, "an integer", given)
    try:
        number = int(given, 0) if isinstance(given, str) else operator.index(given)
    except ValueError:
        raise InvalidArgumentError(f"{argument} is {given!r}, which is not an integer") from None
    if abs(number) >= 2**31:
        raise InvalidArgumentError(f"{argument} is {number}, which is out of range")
    return number


def gpu_of(device: object) -> int | None:
    """The index of "cuda:N", or of a `torch.device` that prints so. None for the cpu."""
    match = re.fullmatch(r"cpu(?::0)?|cuda:(\d{1,9})", str(device).strip().lower())
    if match is None:
        raise InvalidDeviceError(f"there is no device {device!r}; give 'cpu' or 'cuda:N'")
    return None if match[1] is None else int(match[1])

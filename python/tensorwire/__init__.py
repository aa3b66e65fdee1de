"""Moves messages of tensors between processes, by the fastest path that works.

Make a `Context`, `listen` in one process and `connect` in another, and then `send` and `recv`.
"""

import importlib

from tensorwire import _core
from tensorwire._context import Context, Listener
from tensorwire._core import Descriptor, Message, Region, Tensor, TensorInfo
from tensorwire._errors import (
    AddressInUseError,
    CancelledError,
    ClosedError,
    DeviceError,
    DiscardedError,
    Error,
    IncompatibleVersionError,
    InvalidArgumentError,
    InvalidDeviceError,
    PeerLostError,
    ProtocolError,
    ResourceExhaustedError,
    RevokedError,
    TimedOutError,
    UnauthenticatedError,
    UnreachableError,
)
from tensorwire._group import Group
from tensorwire._node import Node
from tensorwire._pipe import Path, PendingCall, Pipe, Stats
from tensorwire._selector import Selector, wait
from tensorwire._work import Work

__version__: str = _core.version()

__all__ = [
    "AddressInUseError",
    "CancelledError",
    "ClosedError",
    "Context",
    "Descriptor",
    "DeviceError",
    "DiscardedError",
    "Error",
    "Group",
    "IncompatibleVersionError",
    "InvalidArgumentError",
    "InvalidDeviceError",
    "Listener",
    "Message",
    "Node",
    "Path",
    "PeerLostError",
    "PendingCall",
    "Pipe",
    "ProtocolError",
    "Region",
    "ResourceExhaustedError",
    "RevokedError",
    "Selector",
    "Stats",
    "Tensor",
    "TensorInfo",
    "TimedOutError",
    "UnauthenticatedError",
    "UnreachableError",
    "Work",
    "wait",
]


def __getattr__(name: str) -> object:
    """These two need other packages, so they are imported only when they are used."""
    if name not in ("prometheus", "ray"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


# Tracebacks and pickles then use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name

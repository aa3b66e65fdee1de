"""Registers the backend "tensorwire" with torch.distributed, and makes its groups."""

import atexit
import os
import socket
import threading
from typing import Any

from torch import distributed

from . import _core
from ._address import interface_address

NAME = "tensorwire"

_lock = threading.Lock()
# By process, since a forked child cannot use its parent's.
_runtimes: dict[int, _core.Runtime] = {}


def register() -> None:
    distributed.Backend.register_backend(NAME, make_backend, extended_api=True, devices=["cpu"])


def runtime() -> _core.Runtime:
    with _lock:
        if os.getpid() not in _runtimes:
            _runtimes[os.getpid()] = made = _core.Runtime()
            atexit.register(made.close)
        return _runtimes[os.getpid()]


def make_backend(group: Any, _options: object) -> _core.GroupBackend:
    name = f"{socket.gethostname()}:{os.getpid()}"
    if group.global_ranks_in_group:
        name = f"global rank {group.global_ranks_in_group[group.group_rank]}, {name}"
    listen = interface_address("GLOO_SOCKET_IFNAME") or ""
    return _core.join(
        runtime(), group.store, group.group_rank, group.group_size, listen, name, group.timeout
    )

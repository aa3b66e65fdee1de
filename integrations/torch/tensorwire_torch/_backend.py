"""Registers the backend with PyTorch, and makes its agent."""

import atexit
import errno
import os
import secrets
from contextlib import ExitStack
from dataclasses import asdict, fields
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch.distributed import rpc

from . import _core
from ._address import address_for, network_identity
from ._devices import Seat, devices_of, faults, reply_map, request_map
from ._forks import guard_barriers
from ._meeting import Meeting, UnansweredError
from ._options import BackendOptions
from ._pickling import explain_missing_memory

NAME = "TENSORWIRE"
# A TCPStore takes a time-out of 0 literally, and counts its milliseconds in 31 bits.
LONGEST_WAIT = timedelta(days=24)


def register() -> None:
    registry = rpc.backend_registry
    earlier = list(registry.BackendType)
    registry.register_backend(NAME, make_options, make_agent)
    # That made a new enum. The old one's name and members must go on working.
    rpc.BackendType = registry.BackendType
    for backend in earlier:
        backend.__class__ = registry.BackendType
    explain_missing_memory()
    atexit.register(leave)


def member() -> Any:
    return rpc.backend_registry.BackendType[NAME]


def metrics() -> dict[str, str]:
    """The current agent's counts of calls and threads, and its paths and bytes to each worker."""
    return dict(rpc.api._get_current_rpc_agent().get_metrics())


def leave() -> None:
    """Stops an agent that was not shut down, while its threads can still use Python."""
    agent = rpc.api._is_current_rpc_agent_set() and rpc.api._get_current_rpc_agent()
    if not isinstance(agent, _core.Agent):
        return
    if not agent.inherited():
        rpc.api._destroy_rref_context(True)
    agent.leave()


def make_options(rpc_timeout: float, init_method: str, **options: Any) -> BackendOptions:
    return BackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)


def introduce(name: str, rank: int, options: Any) -> dict[str, object]:
    if not isinstance(options, rpc.TensorPipeRpcBackendOptions):
        raise TypeError(
            "`rpc_backend_options` must be a `tensorwire_torch.BackendOptions` or a "
            f"`TensorPipeRpcBackendOptions`, not a `{type(options).__name__}`"
        )
    if options.num_worker_threads < 1:
        raise ValueError(f"num_worker_threads must be positive, not {options.num_worker_threads}")
    rpc.WorkerInfo(name, rank)  # Checks both.
    maps = {
        callee: {str(source): str(target) for source, target in pairs.items()}
        for callee, pairs in options.device_maps.items()
    }
    seat = Seat(name, torch.cuda.device_count(), list(map(str, options.devices)), maps)
    return asdict(seat) | {"network": network_identity(), "token": secrets.randbits(64)}


def check(seats: list[Seat]) -> None:
    """Every worker finds the same."""
    ranks: dict[str, int] = {}
    for rank, seat in enumerate(seats):
        if (first := ranks.setdefault(seat.name, rank)) != rank:
            raise RuntimeError(f"the name {seat.name!r} is not unique: ranks {first} and {rank}")
    if found := list(faults(seats)):
        raise ValueError("; ".join(found))


def install(agent: _core.Agent) -> None:
    """Makes it the current agent, and starts its threads."""
    try:
        rpc.api._init_rpc_states(agent)
    except RuntimeError as error:
        # This is all that PyTorch says when its own thread, for retries, does not start.
        if str(error) != os.strerror(errno.EAGAIN):
            raise
        raise RuntimeError(
            f"cannot start a thread for RPC: {error}. "
            "Raise this host's limit on threads or on memory"
        ) from None
    guard_barriers()


def withdraw(agent: _core.Agent) -> None:
    agent.shutdown()
    if rpc.api._is_current_rpc_agent_set():
        rpc.api._reset_current_rpc_agent()


def make_agent(
    store: distributed.Store, name: str, rank: int, world_size: int | None, rpc_backend_options: Any
) -> _core.Agent:
    if not world_size:
        raise ValueError("this backend has no dynamic groups: give init_rpc a world_size")
    if not 0 <= rank < world_size:
        raise ValueError(f"give init_rpc a rank from 0 to {world_size - 1}, not {rank}")
    options = rpc_backend_options
    if not 0 < options.rpc_timeout < LONGEST_WAIT.total_seconds():
        store.set_timeout(LONGEST_WAIT)
    meeting = Meeting(store, name, int(rank), int(world_size))
    cards = meeting.gather(lambda: introduce(name, rank, options))
    seats = [Seat(*(card[field.name] for field in fields(Seat))) for card in cards]
    own = seats[rank]
    try:
        check(seats)
    except (RuntimeError, ValueError):
        meeting.adjourn()
        raise
    devices = devices_of(own, seats)

    with ExitStack() as undo:
        port: _core.Port
        agent: _core.Agent

        def listen() -> str:
            nonlocal port
            one_network = len({card["network"] for card in cards}) == 1
            port = _core.Port(name, address_for(getattr(options, "listen", None), one_network))
            undo.callback(port.close)
            if devices:
                # A tensor may arrive before the program has used a GPU.
                torch.cuda.init()
                if fault := port.gpu_fault():
                    raise RuntimeError(f"Tensorwire cannot use {devices[0]}: {fault}")
            return ",".join(port.addresses())

        addresses = meeting.gather(listen)

        def start() -> None:
            nonlocal agent
            members = [
                _core.Member(
                    rpc.WorkerInfo(seat.name, index),
                    addresses[index],
                    cards[index]["token"],
                    request_map(own, seat),
                    reply_map(seat, own),
                )
                for index, seat in enumerate(seats)
            ]
            threads, timeout = options.num_worker_threads, options.rpc_timeout
            agent = _core.Agent(port, members, rank, devices, threads, timeout)
            undo.callback(withdraw, agent)
            try:
                install(agent)
            except Exception:
                port.close()  # Or the worker that greets this one would wait.
                raise
            # A ring of calls shows a wrong secret or address now, and not at some later call.
            try:
                agent.greet((rank + 1) % len(seats))
            except RuntimeError as error:
                raise UnansweredError(str(error)) from None

        meeting.gather(start)
        meeting.adjourn()
        undo.pop_all()
        return agent

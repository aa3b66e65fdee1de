"""Who takes part: each library, version and setting."""

import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .rows import (
    BEST_RIVAL,
    BEST_UCX,
    CACHE_LINE,
    DEFAULT_UCX,
    GLOO,
    MEMCPY,
    MOONCAKE,
    MULTIPROCESSING,
    NIXL,
    OBJECT_STORE,
    OPEN_MPI,
    OPENSSL,
    OURS,
    OURS_CPP,
    OURS_INTO,
    OURS_PLAIN,
    OURS_POLL,
    PYZMQ,
    RAW_TCP,
    RELEASED_TWINS,
    STOCK,
    STOCK_THP,
    STOCK_UV,
    TENSORPIPE,
    UNIX_SOCKET,
    Row,
)
from .runners import ByRanks, Perftest, Program, Runner, environment


@dataclass(frozen=True)
class Contestant:
    name: str
    transport: str
    groups: tuple[str, ...]
    runner: Runner

    def enters(self, row: Row, cold: bool) -> bool:
        compared = any(group in row.groups for group in self.groups)
        return compared and row.transport == self.transport and self.runner.takes(row, cold)


@dataclass(frozen=True)
class Interpreter:
    """The Python that runs the Python contestants, and its PYTHONPATH."""

    program: Path
    path: str
    has_gloo: bool


# Name, transport, group, program and setting.
PLAIN = (
    ("Tensorwire shm", "shm", OURS, "tensorwire", "default"),
    ("Tensorwire shm poll", "shm", OURS_POLL, "tensorwire", "poll"),
    ("Tensorwire shm read_into", "shm", OURS_INTO, "tensorwire", "into"),
    ("Tensorwire tcp", "tcp", OURS, "tensorwire", "tcp"),
    ("Tensorwire tcp poll", "tcp", OURS_POLL, "tensorwire", "tcp+poll"),
    ("TensorPipe shm+basic", "shm", TENSORPIPE, "tensorpipe", "shm+basic"),
    ("TensorPipe shm+cma", "shm", TENSORPIPE, "tensorpipe", "shm+cma"),
    ("TensorPipe uv+basic", "tcp", TENSORPIPE, "tensorpipe", "uv+basic"),
    ("TensorPipe uv+mpt", "tcp", TENSORPIPE, "tensorpipe", "uv+mpt"),
    ("bare memcpy", "shm", MEMCPY, "bare", "memcpy"),
    ("bare cache line", "shm", CACHE_LINE, "bare", "cache-line"),
    ("bare Unix socket", "shm", UNIX_SOCKET, "bare", "unix"),
    ("bare TCP", "tcp", RAW_TCP, "bare", "tcp"),
    ("bare OpenSSL", "tls", OPENSSL, "bare", "tls"),
    ("Tensorwire in the clear", "tls", OURS_PLAIN, "tensorwire", "tcp"),
)
ENCRYPTED = {"TENSORWIRE_ENCRYPT": "1", "TENSORWIRE_SECRET": "for a measurement on loopback"}
ON_LANES = {
    "TENSORWIRE_TRANSPORTS": "tcp",
    "TENSORWIRE_CHANNELS": "lanes",
    "TENSORWIRE_WORKERS": "4",
}

PYTHON_DRIVER = Path(__file__).parents[2] / "perf/compare/python_driver.py"
# Name, groups, library, and whose memory it receives into.
PYTHON = (
    ("Tensorwire Python into", (OURS,), "tensorwire", "into"),
    ("Tensorwire Python allocating", (OURS,), "tensorwire", "allocating"),
    ("gloo into", (BEST_RIVAL, GLOO), "gloo", "into"),
    ("pyzmq into", (BEST_RIVAL, PYZMQ), "pyzmq", "into"),
    ("pyzmq allocating", (BEST_RIVAL, PYZMQ), "pyzmq", "allocating"),
    ("multiprocessing into", (BEST_RIVAL, MULTIPROCESSING), "multiprocessing", "into"),
    ("multiprocessing allocating", (BEST_RIVAL, MULTIPROCESSING), "multiprocessing", "allocating"),
)

RPC_DRIVER = PYTHON_DRIVER.with_name("rpc_driver.py")
# Name, group, backend and THP_MEM_ALLOC_ENABLE, which puts PyTorch's large tensors on huge pages.
RPC = (
    ("Tensorwire backend", OURS, "tensorwire", "0"),
    ("PyTorch default", STOCK, "tensorpipe", "0"),
    ("PyTorch THP", STOCK_THP, "tensorpipe", "1"),
    ("PyTorch uv", STOCK_UV, "tensorpipe-uv", "0"),
)

# Name, transport, groups, driver and library.
JOBS = (
    ("Tensorwire allocated", "paged", (OURS,), "paged", "tensorwire-allocated"),
    ("Tensorwire registered", "paged", (OURS,), "paged", "tensorwire-registered"),
    ("NIXL", "paged", (NIXL,), "paged", "nixl"),
    ("Mooncake tcp", "paged", (MOONCAKE,), "paged", "mooncake"),
    ("Tensorwire server", "server", (OURS,), "server", "tensorwire"),
    ("pyzmq server", "server", (PYZMQ,), "server", "pyzmq"),
    ("Tensorwire in Ray", "ray", (OURS,), "weights", "ray-tensorwire"),
    ("Ray object store", "ray", (BEST_RIVAL, OBJECT_STORE), "weights", "ray-object-store"),
    ("Ray gloo", "ray", (BEST_RIVAL, GLOO), "weights", "ray-gloo"),
    ("Tensorwire broadcast", "broadcast", (OURS,), "weights", "tensorwire"),
    ("gloo broadcast", "broadcast", (GLOO,), "weights", "gloo"),
)
# These listen on every address, so they are for a private network namespace only.
EXPOSED = ("mooncake", "ray-")

COLLECTIVES_DRIVER = PYTHON_DRIVER.with_name("torch_collectives_driver.py")
# Its own shared memory, with and without the kernel's single copy, and its UCX.
MPI_SETTINGS = {
    "sm": ("--mca", "pml", "ob1", "--mca", "btl", "self,sm"),
    "sm two-copies": ("--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--mca", "smsc", "^cma"),
    "default": (),
}

TCP = {"UCX_TLS": "tcp,self"}
OLD_PROTOCOLS = {"UCX_PROTO_ENABLE": "n"}
TCP_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
SHM_SEGMENTS = {"UCX_MM_SEG_SIZE": "32k", "UCX_RNDV_THRESH": "inf"}
# The first of each transport is its default.
UCX_SETTINGS: dict[str, dict[str, dict[str, str]]] = {
    "shm": {
        "default": {},
        "posix": {"UCX_TLS": "posix,self"},
        "sysv": {"UCX_TLS": "sysv,self"},
        "posix eager-32k": {"UCX_TLS": "posix,self", **SHM_SEGMENTS},
    },
    "tcp": {
        "tcp": TCP,
        "tcp old-protocols": TCP | OLD_PROTOCOLS,
        "tcp segments-256k": TCP | TCP_SEGMENTS,
        "tcp old-protocols segments-256k": TCP | OLD_PROTOCOLS | TCP_SEGMENTS,
    },
}
# Before this version the old protocols are the default, so asking for them changes nothing.
NEW_PROTOCOLS_SINCE = (1, 16)


def ucx_version(program: str, settings: dict[str, str]) -> tuple[int, ...]:
    """The version that the program loads, which it prints with any measurement."""
    command = [program, "each", "0", "warm", "id=probe,test=idle,parts=1x8,messages=1"]
    done = subprocess.run(
        command, env=environment(settings), capture_output=True, text=True, check=False
    )
    found = re.search(r'"version": "(\d+)\.(\d+)', done.stdout)
    if found is None:
        raise SystemExit(f"compare: UCX does not run with {settings}: {done.stderr.strip()}")
    return tuple(map(int, found.groups()))


def ucx_contestants(
    program: str, base: dict[str, str], version: tuple[int, ...], perftest: str | None
) -> Iterator[Contestant]:
    for transport, choices in UCX_SETTINGS.items():
        for index, (label, choice) in enumerate(choices.items()):
            old = OLD_PROTOCOLS.items() <= choice.items()
            if old and version < NEW_PROTOCOLS_SINCE:
                continue
            name = f"UCX {version[0]}.{version[1]} {label}"
            groups = (BEST_UCX, DEFAULT_UCX) if index == 0 else (BEST_UCX,)
            settings = base | choice
            # With the old protocols, a recent UCX refuses get and put.
            each = Program((program, "each"), settings, has_one_sided=not old)
            yield Contestant(name, transport, groups, each)
            gathering = Program((program, "iov"), settings, least_parts=2)
            yield Contestant(f"{name} iov", transport, groups, gathering)
            if perftest is not None and index == 0:
                own = Perftest(Path(perftest), settings)
                yield Contestant(f"{name} perftest", transport, groups, own)


def release_contestants(program: Path) -> Iterator[Contestant]:
    """With each setting of ours that it has. The program's folder is named for the release."""
    for name, transport, group, _, setting in PLAIN:
        if group in RELEASED_TWINS:
            label = name.replace("Tensorwire", f"Release {program.parent.name}")
            runner = Program((str(program), setting))
            yield Contestant(label, transport, (RELEASED_TWINS[group],), runner)


def python_contestants(
    programs: Path, python: Interpreter, checkpoint: Path | None
) -> Iterator[Contestant]:
    # The driver forks, so NumPy must have started no threads.
    settings = {
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": python.path,
        "COMPARE_CHECKPOINT": str(checkpoint or ""),
    }
    for name, groups, library, memory in PYTHON:
        if GLOO in groups and not python.has_gloo:
            continue
        command = (str(python.program), "-B", str(PYTHON_DRIVER), library, memory)
        yield Contestant(name, "python", groups, Program(command, settings, has_cold=False))
    native = Program((f"{programs}/compare-tensorwire", "default"), has_cold=False)
    yield Contestant("Tensorwire C++", "python", (OURS_CPP,), native)


def job_contestants(
    programs: Path, python: Path, path: str, isolated: bool
) -> Iterator[Contestant]:
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo"}
    settings["PYTHONPATH"] = f"{path}:{PYTHON_DRIVER.parent}"
    for name, transport, groups, driver, library in JOBS:
        if isolated or not library.startswith(EXPOSED):
            command = (str(python), "-B", f"{PYTHON_DRIVER.parent}/{driver}_driver.py", library)
            yield Contestant(name, transport, groups, Program(command, settings, has_cold=False))
    for transport, more in (("lanes", ON_LANES), ("lanestls", ON_LANES | ENCRYPTED)):
        command = (str(python), "-B", f"{PYTHON_DRIVER.parent}/lanes_driver.py", "tensorwire")
        runner = Program(command, settings | more, has_cold=False)
        yield Contestant(f"Tensorwire {transport}", transport, (OURS,), runner)
    native = Program((f"{programs}/compare-tensorwire", "default"), has_cold=False)
    yield Contestant("Tensorwire C++ paged", "paged", (OURS_CPP,), native)


def rpc_contestants(python: Path, path: str) -> Iterator[Contestant]:
    settings = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
    for name, group, backend, huge in RPC:
        command = (str(python), "-B", str(RPC_DRIVER), backend)
        program = Program(command, settings | {"THP_MEM_ALLOC_ENABLE": huge}, has_cold=False)
        yield Contestant(name, "rpc", (group,), program)


def all_reduce_contestants(programs: Path, mpi: Path | None) -> Iterator[Contestant]:
    ours = Program((f"{programs}/compare-all-reduce-tensorwire", "default"))
    yield Contestant("Tensorwire group", "allreduce", (OURS,), ByRanks(ours))
    launch = (f"{mpi}/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
    for label, options in MPI_SETTINGS.items() if mpi else ():
        for buffers in ("in-place", "two-buffers"):
            command = (
                *launch,
                *options,
                "-n",
                "{ranks}",
                f"{programs}/compare-all-reduce-mpi",
                buffers,
            )
            runner = ByRanks(Program(command, {"UCX_NET_DEVICES": "lo"}))
            yield Contestant(f"Open MPI {label} {buffers}", "allreduce", (OPEN_MPI,), runner)


def c10d_contestants(python: Path, path: str) -> Iterator[Contestant]:
    settings = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    for name, transport, group, backend, more in (
        ("Tensorwire c10d", "c10d", OURS, "tensorwire", {}),
        ("gloo c10d", "c10d", GLOO, "gloo", {}),
        ("Tensorwire c10d tcp", "c10dtcp", OURS, "tensorwire", {"TENSORWIRE_TRANSPORTS": "tcp"}),
        ("gloo c10d tcp", "c10dtcp", GLOO, "gloo", {}),
    ):
        program = Program((str(python), "-B", str(COLLECTIVES_DRIVER), backend), settings | more)
        yield Contestant(name, transport, (group,), ByRanks(program))


def find_contestants(programs: Path, prefixes: Sequence[Path], isolated: bool) -> list[Contestant]:
    """With the system's UCX, and that under each prefix."""
    found = [
        Contestant(name, transport, (group,), Program((f"{programs}/compare-{program}", setting)))
        for name, transport, group, program, setting in PLAIN
    ]
    encrypted = Program((f"{programs}/compare-tensorwire", "tcp"), ENCRYPTED)
    found.append(Contestant("Tensorwire encrypted", "tls", (OURS,), encrypted))
    ucx = f"{programs}/compare-ucx"
    versions = set()
    for prefix in (None, *prefixes):
        base = {"UCX_NET_DEVICES": "lo"}
        if prefix is not None:
            base["LD_LIBRARY_PATH"] = str(prefix / "lib")
        version = ucx_version(ucx, base)
        if version not in versions:
            versions.add(version)
            perftest = shutil.which("ucx_perftest", path=prefix / "bin" if prefix else None)
            found += ucx_contestants(ucx, base, version, perftest if isolated else None)
    return found

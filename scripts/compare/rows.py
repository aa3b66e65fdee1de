"""What a row of the comparison is, and the groups of contestants that it may compare."""

from dataclasses import dataclass

from .metrics import Metric

KIB = 2**10
MIB = 2**20

# A group's figure in a row is that of its best contestant there.
OURS = "Tensorwire"
OURS_POLL = "Tensorwire, poll"
OURS_INTO = "Tensorwire, read_into"
RELEASE = "last release"
RELEASE_POLL = "last release, poll"
BEST_UCX = "best UCX"
DEFAULT_UCX = "default UCX"
TENSORPIPE = "TensorPipe"
MEMCPY = "memcpy"
CACHE_LINE = "cache line"
RAW_TCP = "raw TCP"
UNIX_SOCKET = "Unix socket"
# In the Python rows, OURS is the Python package.
OURS_CPP = "Tensorwire, C++"
BEST_RIVAL = "best rival"
GLOO = "gloo"
PYZMQ = "pyzmq"
MULTIPROCESSING = "multiprocessing"
# In the RPC rows, OURS is the backend, and these are PyTorch's own with different settings.
STOCK = "TensorPipe backend"
STOCK_THP = "TensorPipe backend, THP"
STOCK_UV = "TensorPipe backend, uv"
# In the allreduce- rows; and in the c10d- rows, OURS is the backend of torch.distributed.
OPEN_MPI = "Open MPI"
# In the tls- rows, OURS is encrypted.
OURS_PLAIN = "Tensorwire, in the clear"
OPENSSL = "bare OpenSSL"
# In the rows of Python's jobs.
NIXL = "NIXL"
MOONCAKE = "Mooncake"
OBJECT_STORE = "object store"

LIBRARIES = (OURS, BEST_UCX, DEFAULT_UCX, TENSORPIPE)
RELEASED_TWINS = {OURS: RELEASE, OURS_POLL: RELEASE_POLL}

# A message, as runs of (count, bytes).
Parts = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Case:
    """What a program is asked to do. perf/compare/case.h explains the fields."""

    test: str
    parts: Parts
    payloads: int = 0
    senders: int = 1
    messages: int = 0
    one_core: bool = False
    region: bool = False
    scattered: bool = False

    @property
    def size(self) -> int:
        return sum(count * length for count, length in self.parts)

    @property
    def one_sided(self) -> bool:
        return self.test in ("get", "put")

    @property
    def part_count(self) -> int:
        return sum(count for count, _ in self.parts)


@dataclass(frozen=True)
class Target:
    """Bounds the subject's figure, or its ratio to the reference's, from the worse side."""

    bound: float
    reference: str | None = None
    subject: str = OURS
    # By default, the row's first.
    metric: Metric | None = None


@dataclass(frozen=True)
class Row:
    id: str
    title: str
    case: Case
    # The first ranks the contestants.
    metrics: tuple[Metric, ...]
    groups: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    # The title of the size sweep that it belongs to, if any.
    sweep: str = ""

    @property
    def transport(self) -> str:
        return self.id.partition("-")[0]


def size_name(size: int) -> str:
    unit, name = next(pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= pair[0])
    return f"{size // unit} {name}"

"""Every row that is measured, with its targets."""

from dataclasses import replace

from .metrics import (
    BANDWIDTH,
    CALL_TIME,
    CALLS,
    CPU,
    LATENCY,
    LOOP_SHARE,
    MEMORY,
    RATE,
    ROUND_TRIP,
    SENDER_CPU,
)
from .rows import (
    BEST_RIVAL,
    BEST_UCX,
    CACHE_LINE,
    DEFAULT_UCX,
    GLOO,
    KIB,
    LIBRARIES,
    MEMCPY,
    MIB,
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
    Case,
    Parts,
    Row,
    Target,
    size_name,
)

SIZES = (64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB, 256 * MIB)
SHM_SWEEP = "Shared memory bandwidth"
# Targets for the geometric mean of a sweep's ratios.
SWEEP_TARGETS = {SHM_SWEEP: Target(1.2, BEST_UCX)}
DDP_ROW = "c10d-ddp-step"
CHECKPOINT_ROW = "python-checkpoint"
# A sender that only waits spends less than this percentage of its core.
IDLE_SENDER = 10


def single(test: str, size: int) -> Case:
    return Case(test, ((1, size),))


def sweep(
    prefix: str, title: str, groups: tuple[str, ...], *targets: Target, region: bool = False
) -> list[Row]:
    return [
        Row(
            f"{prefix}-{size_name(size).replace(' ', '')}",
            f"{title}, {size_name(size)}",
            replace(single("stream", size), region=region),
            (BANDWIDTH, SENDER_CPU) if region else (BANDWIDTH,),
            groups,
            targets,
            title,
        )
        for size in SIZES
        if size >= MIB or not region
    ]


def model_weights(masks: bool = False) -> Parts:
    """A 12-layer transformer of width 768 in float32: 148 tensors, 498 MB.

    With each layer's attention mask, these are the 160 tensors and 548 MB of GPT-2's checkpoint.
    """
    width = 768
    norm = [width, width]
    attention = [3 * width * width, 3 * width, width * width, width]
    feed_forward = [4 * width * width, 4 * width, 4 * width * width, width]
    mask = [1024 * 1024] if masks else []
    layer = norm + mask + attention + norm + feed_forward
    return tuple((1, 4 * floats) for floats in [50257 * width, 1024 * width, *layer * 12, *norm])


def workloads(transport: str, name: str, fan_in_targets: tuple[Target, ...] = ()) -> list[Row]:
    rpc = Case("latency", ((4, 256), (1, 64 * KIB)), payloads=4)
    weights = Case("stream", model_weights())
    blocks = Case("stream", ((10_000, 32 * KIB),))
    fan_in = replace(single("stream", 256 * KIB), senders=8)
    ping = single("ping_stream", 16 * MIB)
    targets = (Target(1, TENSORPIPE), Target(1, DEFAULT_UCX))
    return [
        Row(
            f"{transport}-work-{key}",
            f"{name}: {title}",
            case,
            metrics,
            LIBRARIES,
            (*targets, *fan_in_targets) if case is fan_in else targets,
        )
        for key, title, case, metrics in (
            ("rpc", "RPC of 4 x 256 B and 64 KiB", rpc, (LATENCY,)),
            ("weights", "weights, 148 tensors, 498 MB", weights, (BANDWIDTH,)),
            ("kv", "KV cache, 10,000 x 32 KiB", blocks, (BANDWIDTH,)),
            ("fan-in", "8 senders of 256 KiB", fan_in, (BANDWIDTH,)),
            ("ping", "ping beside a 16 MiB stream", ping, (LATENCY, BANDWIDTH)),
        )
    ]


def one_sided(transport: str, case: Case, reference: str, bound: float | None) -> Row:
    ((count, length),) = case.parts
    size = size_name(length)
    key, title = (f"{count}x{size}", f"{count:,} x {size}") if count > 1 else (size, size)
    return Row(
        f"{transport}-{case.test}-{key.replace(' ', '')}",
        f"{'TCP' if transport == 'tcp' else 'From a region'}: {case.test} of {title}",
        replace(case, region=transport == "shm"),
        (BANDWIDTH,),
        (OURS, reference),
        () if bound is None else (Target(bound, reference),),
    )


def in_both_modes(bound: float, reference: str) -> tuple[Target, ...]:
    return Target(bound, reference, OURS), Target(bound, reference, OURS_POLL)


def shm_rows() -> list[Row]:
    bandwidth = sweep(
        "shm-bw", SHM_SWEEP, (*LIBRARIES, MEMCPY), Target(2, DEFAULT_UCX), Target(0.9, BEST_UCX)
    )
    return [
        Row(
            "shm-lat-8B",
            "Shared memory latency, 8 B",
            single("latency", 8),
            (LATENCY,),
            (OURS_POLL, *LIBRARIES, CACHE_LINE),
            (*in_both_modes(1.2, BEST_UCX), Target(1 / 15, TENSORPIPE)),
        ),
        Row(
            "shm-lat-4KiB",
            "Shared memory latency, 4 KiB",
            single("latency", 4 * KIB),
            (LATENCY,),
            (OURS_POLL, *LIBRARIES),
            (Target(1.5, BEST_UCX, OURS_POLL),),
        ),
        Row(
            "shm-rate-8B",
            "Shared memory message rate, 8 B",
            single("stream", 8),
            (RATE,),
            (OURS_INTO, OURS_POLL, *LIBRARIES),
            (*in_both_modes(0.8, BEST_UCX), Target(1, BEST_UCX, OURS_INTO)),
        ),
        *(
            replace(row, targets=(*row.targets, Target(1.5, BEST_UCX)))
            if row.case.size == 16 * MIB
            else row
            for row in bandwidth
        ),
        *sweep(
            "shm-region",
            "From a region",
            (OURS, MEMCPY),
            Target(0.9, MEMCPY),
            Target(IDLE_SENDER, metric=SENDER_CPU),
            region=True,
        ),
        *(one_sided("shm", single("get", size * MIB), MEMCPY, 0.9) for size in (1, 16, 256)),
        one_sided("shm", Case("get", ((10_000, 4 * KIB),), scattered=True), MEMCPY, 0.6),
        one_sided("shm", single("put", 16 * MIB), MEMCPY, None),
        Row(
            "shm-many-200x4KiB",
            "200 tensors of 4 KiB in a message",
            Case("latency", ((200, 4 * KIB),)),
            (LATENCY,),
            LIBRARIES,
            (Target(0.9, BEST_UCX), Target(0.5, BEST_UCX)),
        ),
        *workloads("shm", "Shared memory", fan_in_targets=(Target(1, BEST_UCX),)),
        Row(
            "shm-one-core-8B",
            "Both peers on one core, 8 B",
            replace(single("latency", 8), one_core=True),
            (LATENCY,),
            (OURS, DEFAULT_UCX, TENSORPIPE, UNIX_SOCKET),
            (Target(2, UNIX_SOCKET),),
        ),
        Row(
            "shm-memory",
            "Memory beyond the buffers, moving 4 GiB",
            replace(single("stream", 256 * MIB), messages=16),
            (MEMORY,),
            (OURS, DEFAULT_UCX, TENSORPIPE),
            (Target(64),),
        ),
        # UCX has no thread that waits: its caller chooses what idling costs.
        Row(
            "shm-idle",
            "An idle pipe",
            replace(single("idle", 8), messages=1),
            (CPU,),
            (OURS, TENSORPIPE),
            (Target(1),),
        ),
    ]


def tcp_rows() -> list[Row]:
    return [
        Row(
            "tcp-lat-8B",
            "TCP latency, 8 B",
            single("latency", 8),
            (LATENCY,),
            (OURS_POLL, *LIBRARIES, RAW_TCP),
            (Target(1, BEST_UCX), Target(1 / 5, TENSORPIPE)),
        ),
        *sweep(
            "tcp-bw",
            "TCP bandwidth",
            (*LIBRARIES, RAW_TCP),
            Target(1.1, BEST_UCX),
            Target(0.9, RAW_TCP),
        ),
        *workloads("tcp", "TCP"),
        *(
            one_sided("tcp", single(test, size), BEST_UCX, 1)
            for test in ("get", "put")
            for size in (64 * KIB, 16 * MIB)
        ),
    ]


def python_rows() -> list[Row]:
    groups = (OURS, OURS_CPP, BEST_RIVAL, GLOO, PYZMQ, MULTIPROCESSING)
    twice, near_cpp = Target(2, BEST_RIVAL), Target(0.9, OURS_CPP)
    return [
        Row(
            "python-lat-64B",
            "Python latency, an array of 64 B",
            single("latency", 64),
            (LATENCY,),
            groups,
            (Target(1 / 3, BEST_RIVAL),),
        ),
        *(
            Row(
                f"python-bw-{size}MiB",
                f"Python bandwidth, {size} MiB",
                single("stream", size * MIB),
                (BANDWIDTH,),
                groups,
                targets,
            )
            for size, targets in ((1, (twice,)), (16, (near_cpp,)), (128, (twice, near_cpp)))
        ),
        Row(
            CHECKPOINT_ROW,
            "Python bandwidth, a checkpoint",
            Case("stream", model_weights(masks=True)),
            (BANDWIDTH,),
            groups,
            (twice, near_cpp),
        ),
    ]


def rpc_rows() -> list[Row]:
    groups = (OURS, STOCK, STOCK_THP, STOCK_UV)
    echoes = (
        (4, (Target(0.5, STOCK),)),
        (MIB, (Target(1 / 1.5, STOCK),)),
        (128 * MIB, (Target(1 / 3, STOCK), Target(1, STOCK_THP))),
    )
    return [
        *(
            Row(
                f"rpc-echo-{size_name(size).replace(' ', '')}",
                f"RPC round trip, {size_name(size)} each way",
                single("latency", size),
                (ROUND_TRIP,),
                groups,
                targets,
            )
            for size, targets in echoes
        ),
        Row(
            "rpc-async",
            "Asynchronous RPCs of 4 B",
            single("stream", 4),
            (CALLS,),
            groups,
            (Target(3, STOCK),),
        ),
        Row("rpc-idle", "An idle RPC worker", single("idle", 4), (CPU,), groups, (Target(1),)),
    ]


def collective_rows() -> list[Row]:
    """Each target is a speed-up for 2 ranks. A case's senders are its ranks."""
    kinds = (
        ("allreduce", "All-reduce from C++", OPEN_MPI, (0.5, 1, 1.2)),
        ("c10d", "All-reduce from PyTorch", GLOO, (10, 5, 3)),
        ("c10dtcp", "All-reduce from PyTorch on TCP", GLOO, (4, 2, 1.3)),
    )
    rows = [
        Row(
            f"{prefix}-{ranks}x{size_name(size).replace(' ', '')}",
            f"{title}, {size_name(size)} among {ranks} ranks",
            replace(single("stream", size), senders=ranks),
            (CALL_TIME,),
            (OURS, rival),
            (Target(1 / speed_up, rival),) if ranks == 2 else (),
        )
        for prefix, title, rival, speed_ups in kinds
        for ranks in (2, 4, 8)
        for size, speed_up in zip((8, MIB, 25 * MIB), speed_ups, strict=True)
    ]
    step = replace(single("ddp", 0), senders=2)
    return [
        *rows,
        Row(DDP_ROW, "A DDP step of distilgpt2, 2 ranks", step, (CALL_TIME,), (OURS, GLOO)),
    ]


def encryption_rows() -> list[Row]:
    return [
        Row(
            "tls-bw-16MiB",
            "Encrypted bandwidth, 16 MiB",
            single("stream", 16 * MIB),
            (BANDWIDTH,),
            (OURS, OPENSSL, OURS_PLAIN),
            (Target(0.9, OPENSSL),),
        ),
        Row(
            "tls-lat-8B",
            "Encrypted latency, 8 B",
            single("latency", 8),
            (LATENCY,),
            (OURS, OURS_PLAIN),
            (Target(1.4, OURS_PLAIN),),
        ),
        *(
            Row(
                f"{prefix}-64MiB",
                f"{title} with 4 workers, 64 MiB",
                single("stream", 64 * MIB),
                (LOOP_SHARE, BANDWIDTH),
                (OURS,),
                (Target(15),),
            )
            for prefix, title in (("lanes", "Lanes"), ("lanestls", "Encrypted lanes"))
        ),
    ]


def job_rows() -> list[Row]:
    def paged(test: str, count: int, size: int, groups: tuple[str, ...], target: Target) -> Row:
        return Row(
            f"paged-{test}-{count}x{size_name(size).replace(' ', '')}",
            f"A {test} of {count:,} blocks of {size_name(size)} from Python",
            Case(test, ((count, size),), region=True, scattered=True),
            (BANDWIDTH,),
            (OURS, *groups),
            (target,),
        )

    weights = Case("stream", model_weights())
    return [
        paged("get", 4096, 4 * KIB, (OURS_CPP,), Target(1 / 1.2, OURS_CPP)),
        *(
            paged(test, 1024, 32 * KIB, (NIXL, MOONCAKE), Target(3, NIXL))
            for test in ("get", "put")
        ),
        Row(
            "server-64x4KiB",
            "An echo server on one thread, 64 clients of 4 KiB",
            replace(single("selector", 4 * KIB), senders=64),
            (CALLS,),
            (OURS, PYZMQ),
            (Target(2, PYZMQ),),
        ),
        Row(
            "server-asyncio-4KiB",
            "An echo of 4 KiB under asyncio",
            single("asyncio", 4 * KIB),
            (CALLS,),
            (OURS, PYZMQ),
            (Target(1.5, PYZMQ),),
        ),
        Row(
            "ray-weights",
            "GPT-2's weights between Ray actors",
            weights,
            (BANDWIDTH,),
            (OURS, BEST_RIVAL, OBJECT_STORE, GLOO),
            (Target(3, BEST_RIVAL),),
        ),
        Row(
            "broadcast-weights",
            "GPT-2's weights to 3 workers",
            replace(weights, senders=4),
            (BANDWIDTH,),
            (OURS, GLOO),
            (Target(2, GLOO),),
        ),
    ]


def beside_release(row: Row) -> Row:
    """Each mode must be no slower than it was. Memory and idling keep their fixed bounds."""
    pairs = {ours: theirs for ours, theirs in RELEASED_TWINS.items() if ours in row.groups}
    timed = row.metrics[0] not in (CPU, MEMORY)
    targets = [Target(1, theirs, ours) for ours, theirs in pairs.items() if timed]
    return replace(row, groups=(*row.groups, *pairs.values()), targets=(*row.targets, *targets))


ROWS = (
    *map(beside_release, shm_rows() + tcp_rows()),
    *python_rows(),
    *rpc_rows(),
    *collective_rows(),
    *job_rows(),
    *encryption_rows(),
)

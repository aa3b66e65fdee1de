"""Measures a backend of torch.distributed.rpc, with the arguments and output of driver.cpp.

    rpc_driver.py tensorwire|tensorpipe|tensorpipe-uv SECONDS warm CASE...

One worker calls a function of the other that returns its tensor. Neither is pinned, since each has
several threads. A case's test is "latency" (one call at a time), "stream" (asynchronous calls) or
"idle".
"""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import rpc

BACKENDS = ("tensorwire", "tensorpipe", "tensorpipe-uv")
# A call takes hundreds of times as long as a bare message, so these runs are longer.
STRETCH = 8
WARM_UP_SHARE = 0.25
# Asynchronous calls that are made before the first is waited for.
WINDOW = 256
PATIENCE = 60


def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def cpu_seconds() -> float:
    return time.process_time()


def call(tensor: torch.Tensor) -> list[Any]:
    return [rpc.rpc_sync("callee", echo, args=(tensor,))]


def call_many(tensor: torch.Tensor) -> list[Any]:
    futures = [rpc.rpc_async("callee", echo, args=(tensor,)) for _ in range(WINDOW)]
    return [future.wait() for future in futures]


def repeat(
    step: Callable[[torch.Tensor], list[Any]], tensor: torch.Tensor, seconds: float
) -> dict[str, float]:
    """Takes at least two steps, so that memory from the first is there to be reused."""
    steps, calls, start = 0, 0, time.perf_counter()
    while True:
        replies = step(tensor)
        steps, calls, took = steps + 1, calls + len(replies), time.perf_counter() - start
        if steps >= 2 and took >= seconds:
            break
        del replies
    if not all(torch.equal(reply, tensor) for reply in replies):
        sys.exit("wrong bytes arrived")
    return {"seconds": took, "messages": calls, "round_trips": calls}


def idle(seconds: float) -> dict[str, float]:
    theirs, own, start = rpc.rpc_sync("callee", cpu_seconds), cpu_seconds(), time.perf_counter()
    time.sleep(seconds)
    took, own = time.perf_counter() - start, cpu_seconds() - own
    theirs = rpc.rpc_sync("callee", cpu_seconds) - theirs
    return {"seconds": took, "messages": 1, "sender_cpu": own, "receiver_cpu": theirs}


def measure(case: dict[str, str], seconds: float) -> dict[str, float]:
    if case["test"] == "idle":
        return idle(2 * seconds)
    length = int(case["parts"].removeprefix("1x"))
    tensor = torch.arange(length // 4, dtype=torch.int32)
    step = {"latency": call, "stream": call_many}[case["test"]]
    repeat(step, tensor, seconds * WARM_UP_SHARE)
    return repeat(step, tensor, seconds)


def work(backend: str, rank: int, store: str, seconds: float, cases: list[str]) -> None:
    # Libraries log to standard output, which is for the results.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.alarm(round(PATIENCE + 10 * seconds * len(cases)))
    # As under torchrun. OpenMP's threads would spin for a while after each check of the bytes.
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{store}", _transports=["uv"] if backend == "tensorpipe-uv" else None
    )
    chosen = rpc.BackendType.TENSORPIPE
    if backend == "tensorwire":
        chosen = importlib.import_module("tensorwire_torch").BACKEND
    rpc.init_rpc(("caller", "callee")[rank], chosen, rank, 2, options)
    for text in cases if rank == 0 else ():
        case = dict(field.split("=") for field in text.split(","))
        version = "" if backend == "tensorwire" else torch.__version__
        outcome = {"id": case["id"], "version": version, **measure(case, seconds)}
        print(json.dumps(outcome), file=results, flush=True)
    rpc.shutdown()


def main(arguments: list[str]) -> int:
    if len(arguments) < 4 or arguments[0] not in BACKENDS or arguments[2] != "warm":
        sys.exit(__doc__)
    backend, seconds, _, *cases = arguments
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        common = (f"{folder}/store", float(seconds) * STRETCH, cases)
        caller, callee = (fork.Process(target=work, args=(backend, n, *common)) for n in range(2))
        caller.start()
        callee.start()
        caller.join()
        if caller.exitcode != 0:
            callee.kill()
        callee.join()
    return int(caller.exitcode != 0 or callee.exitcode != 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Measures a backend of torch.distributed, with the arguments and output of driver.cpp.

    torch_collectives_driver.py tensorwire|gloo SECONDS warm CASE...

A case's senders are its ranks, and are the same in each. Its test is "stream", for all-reduces one
after another, or "ddp", for training steps of distilgpt2. No rank is pinned.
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

import torch
from torch import distributed

# Gloo needs this long for a few calls.
STRETCH = 4
PATIENCE = 120
# Tokens in each rank's batch.
DDP_TOKENS = 32


def time_calls(call: Callable[[], object], count: int) -> float:
    """Every rank is given rank 0's time."""
    start = time.perf_counter()
    for _ in range(count):
        call()
    seconds = torch.tensor(time.perf_counter() - start)
    distributed.broadcast(seconds, 0)
    return float(seconds)


def repeat(call: Callable[[], object], seconds: float) -> dict[str, float]:
    time_calls(call, 2)
    count = 1
    while (took := time_calls(call, count)) < seconds / 4:
        count *= 2
    count = max(3, round(count * seconds / took))
    return {"seconds": time_calls(call, count), "messages": count}


def all_reduce(length: int, seconds: float) -> dict[str, float]:
    tensor = torch.ones(length // 4)
    outcome = repeat(lambda: distributed.all_reduce(tensor), seconds)
    size = distributed.get_world_size()
    distributed.all_reduce(tensor.fill_(distributed.get_rank() + 1))
    if not torch.all(tensor == size * (size + 1) / 2):
        sys.exit("a wrong sum")
    return outcome


def ddp_step(seconds: float) -> dict[str, float]:
    """The model has distilgpt2's shape and random weights, which take as long as the real ones."""
    transformers = importlib.import_module("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    tokens = torch.randint(50257, (1, DDP_TOKENS))

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return repeat(step, seconds)


def work(backend: str, rank: int, store: str, seconds: float, cases: list[dict[str, str]]) -> None:
    # Libraries log to standard output, which is for the results.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.alarm(round(PATIENCE + 10 * seconds * len(cases)))
    torch.set_num_threads(1)  # As under torchrun.
    size = int(cases[0]["senders"])
    distributed.init_process_group(backend, f"file://{store}", world_size=size, rank=rank)
    for case in cases:
        length = int(case["parts"].removeprefix("1x"))
        outcome = ddp_step(seconds) if case["test"] == "ddp" else all_reduce(length, seconds)
        if rank == 0:
            version = torch.__version__ if backend == "gloo" else ""
            print(json.dumps({"id": case["id"], "version": version, **outcome}), file=results)
            results.flush()
    distributed.destroy_process_group()


def main(arguments: list[str]) -> int:
    if len(arguments) < 4 or arguments[0] not in ("tensorwire", "gloo") or arguments[2] != "warm":
        sys.exit(__doc__)
    backend, seconds, _, *texts = arguments
    cases = [dict(field.split("=") for field in text.split(",")) for text in texts]
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        common = (f"{folder}/store", float(seconds) * STRETCH, cases)
        ranks = [
            fork.Process(target=work, args=(backend, rank, *common))
            for rank in range(int(cases[0]["senders"]))
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            if ranks[0].exitcode:
                process.kill()
            process.join()
    return int(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

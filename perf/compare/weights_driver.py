"""Measures how a model's weights reach other processes. See jobs.py.

LIBRARY is ray-tensorwire, ray-object-store or ray-gloo, between two actors; or else tensorwire or
gloo, for a broadcast into the models of the case's other senders.
"""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from jobs import Case, Outcome, forked, main, repeat


def make_weights(lengths: list[int], *, blank: bool = False) -> dict[str, Any]:
    return {
        f"weight{index}": torch.full((length // 4,), 0.0 if blank else index + 1.0)
        for index, length in enumerate(lengths)
    }


def are_intact(weights: dict[str, Any]) -> bool:
    return all(bool((one == index + 1).all()) for index, one in enumerate(weights.values()))


def between_actors(transport: str | None, case: Case) -> Outcome:
    """The receiver holds the last weights until it has the next, as a worker would."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray = importlib.import_module("ray")

    class Actor:
        def load(self, lengths: list[int]) -> None:
            self.weights = make_weights(lengths)

        def give(self) -> dict[str, Any]:
            return self.weights

        def take(self, weights: dict[str, Any]) -> None:
            self.weights = weights

        def check(self) -> bool:
            return are_intact(self.weights)

    importlib.import_module("tensorwire.ray").register()
    if transport is not None:
        Actor.give = ray.method(tensor_transport=transport)(Actor.give)  # type: ignore[method-assign]
    ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False, object_store_memory=2 << 30)
    try:
        sender, receiver = (ray.remote(Actor).remote() for _ in range(2))
        if transport == "gloo":
            collective = importlib.import_module("ray.experimental.collective")
            collective.create_collective_group([sender, receiver], backend="gloo")
        ray.get(sender.load.remote(case.lengths))

        def run(count: int) -> None:
            for _ in range(count):
                ray.get(receiver.take.remote(sender.give.remote()))

        outcome = repeat(run, case.seconds)
        intact = ray.get(receiver.check.remote())
    finally:
        ray.shutdown()
    version = "" if transport == "tensorwire" else ray.__version__
    return outcome | {"version": version} if intact else {"error": "wrong bytes arrived"}


def join(library: str, folder: str, rank: int, size: int) -> Callable[[dict[str, Any]], object]:
    """Gives a broadcast that ends at the root only when every rank has the weights."""
    if library == "tensorwire":
        tensorwire = importlib.import_module("tensorwire")
        group = tensorwire.Group(
            tensorwire.Context(), rank=rank, size=size, rendezvous=f"unix:{folder}/group"
        )
        return lambda weights: (group.broadcast(weights), group.barrier())
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=size)

    def broadcast(weights: dict[str, Any]) -> None:
        for work in [distributed.broadcast(one, 0, async_op=True) for one in weights.values()]:
            work.wait()
        distributed.barrier()

    return broadcast


def to_workers(library: str, case: Case) -> Outcome:
    def work(line: Connection, rank: int) -> None:
        weights = make_weights(case.lengths, blank=True)
        broadcast = join(library, folder, rank, case.senders)
        while count := line.recv():
            for _ in range(count):
                broadcast(weights)
        line.send(are_intact(weights))

    def run(count: int) -> None:
        for line in lines:
            line.send(count)
        for _ in range(count):
            broadcast(weights)

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        lines = [stack.enter_context(forked(work, rank)) for rank in range(1, case.senders)]
        weights = make_weights(case.lengths)
        broadcast = join(library, folder, 0, case.senders)
        outcome = repeat(run, case.seconds)
        run(0)
        if not all(line.recv() for line in lines):
            return {"error": "wrong bytes arrived"}
    return outcome | {"version": "" if library == "tensorwire" else torch.__version__}


if __name__ == "__main__":
    main(
        {
            "ray-tensorwire": partial(between_actors, "tensorwire"),
            "ray-object-store": partial(between_actors, None),
            "ray-gloo": partial(between_actors, "gloo"),
            "tensorwire": partial(to_workers, "tensorwire"),
            "gloo": partial(to_workers, "gloo"),
        },
        __doc__,
    )

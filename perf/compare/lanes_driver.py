"""Measures who spends the CPU time of a transfer on lanes. See jobs.py.

LIBRARY is tensorwire, and the environment has its options. Of both ends together, the loop's time
is given as the sender's, and that of every thread as the receiver's.
"""

import importlib
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jobs import Case, Outcome, forked, main, repeat


def cpu_seconds() -> tuple[float, float]:
    """Those of this process's threads other than the workers, and those of all."""
    times = {
        task: int((task / "schedstat").read_text().split()[0]) / 1e9
        for task in Path("/proc/self/task").iterdir()
    }
    others = [task for task in times if (task / "comm").read_text() != "tensorwire-io\n"]
    return sum(map(times.__getitem__, others)), sum(times.values())


def measure(case: Case) -> Outcome:
    tensorwire = importlib.import_module("tensorwire")
    source = bytes(range(256)) * (case.lengths[0] // 256)
    spent: list[Any] = []

    def receive(line: Connection) -> None:
        listener = tensorwire.Context().listen("127.0.0.1:0")
        line.send(listener.address)
        pipe, sink = listener.accept(), bytearray(len(source))
        while count := line.recv():
            before = cpu_seconds()
            for _ in range(count):
                pipe.recv(sink)
            line.send((before, cpu_seconds()))
        line.send(sink == source)

    def run(count: int) -> None:
        line.send(count)
        before = cpu_seconds()
        for _ in range(count):
            pipe.send(source)
        spent[:] = [(before, cpu_seconds()), line.recv()]

    with forked(receive) as line:
        pipe = tensorwire.Context().connect(line.recv())
        outcome = repeat(run, case.seconds)
        line.send(0)
        if not line.recv():
            return {"error": "wrong bytes arrived"}
    loop, total = (sum(after[kind] - before[kind] for before, after in spent) for kind in (0, 1))
    return outcome | {"sender_cpu": loop, "receiver_cpu": total, "version": tensorwire.__version__}


if __name__ == "__main__":
    main({"tensorwire": measure}, __doc__)

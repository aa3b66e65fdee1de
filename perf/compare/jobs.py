"""What the drivers of Python's jobs share. Each has the arguments and output of driver.cpp:

DRIVER LIBRARY SECONDS warm CASE...
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

PATIENCE = 180
Outcome = dict[str, object]


@dataclass(frozen=True)
class Case:
    id: str
    test: str
    lengths: list[int]
    senders: int
    seconds: float

    @staticmethod
    def parse(text: str, seconds: float) -> "Case":
        fields = dict(field.split("=") for field in text.split(","))
        runs = (map(int, run.split("x")) for run in fields["parts"].split("+"))
        lengths = [length for count, length in runs for _ in range(count)]
        return Case(fields["id"], fields["test"], lengths, int(fields["senders"]), seconds)


def repeat(run: Callable[[int], object], seconds: float) -> Outcome:
    """Warms up, and then times `run(count)` for about that long."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        run(count)
        return time.perf_counter() - start

    timed(2)
    count = 1
    while (took := timed(count)) < seconds / 4:
        count *= 2
    count = max(3, round(count * seconds / took))
    return {"seconds": timed(count), "messages": count}


@contextlib.contextmanager
def forked(body: Callable[..., object], *arguments: object) -> Iterator[Connection]:
    """Runs `body(line, *arguments)` in a child, which the end of the block kills."""

    def bounded() -> None:
        signal.alarm(PATIENCE)
        body(far, *arguments)

    fork = multiprocessing.get_context("fork")
    near, far = fork.Pipe()
    child = fork.Process(target=bounded)
    child.start()
    far.close()
    try:
        yield near
    finally:
        child.kill()
        child.join()


def main(libraries: Mapping[str, Callable[[Case], Outcome]], usage: Any) -> None:
    """Each case has a process of its own."""
    if len(sys.argv) < 5 or sys.argv[1] not in libraries:
        sys.exit(usage)

    def measure(line: Connection, case: Case) -> None:
        # Libraries log to standard output, which is for the results.
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        line.send(libraries[sys.argv[1]](case))

    for text in sys.argv[4:]:
        case = Case.parse(text, float(sys.argv[2]))
        with forked(measure, case) as line:
            try:
                outcome = line.recv()
            except EOFError:
                outcome = {"error": "a process has gone"}
        print(json.dumps({"id": case.id, **outcome}), flush=True)

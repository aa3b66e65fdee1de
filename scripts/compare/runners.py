"""Starts the programs that measure, and reads what they print."""

import json
import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Protocol

from .metrics import Sample
from .rows import KIB, Row

# For each row's id, a sample or why there is none.
Outcomes = dict[str, Sample | str]


class Runner(Protocol):
    def takes(self, row: Row, cold: bool) -> bool: ...

    def run(self, rows: Sequence[Row], seconds: float, cold: bool) -> Outcomes: ...


def environment(settings: Mapping[str, str]) -> dict[str, str]:
    """This process's, but the peers have no settings other than these."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("UCX_", "TP_"))}
    return {**kept, **settings}


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def case_argument(row: Row) -> str:
    fields = asdict(row.case)
    test = fields.pop("test")
    parts = "+".join(f"{count}x{length}" for count, length in fields.pop("parts"))
    numbers = [f"{key}={int(value)}" for key, value in fields.items()]
    return ",".join([f"id={row.id}", f"test={test}", f"parts={parts}", *numbers])


@dataclass(frozen=True)
class Program:
    """Runs `COMMAND SECONDS warm|cold CASE...`, which prints a line of JSON for each case: its
    "id", and either an "error" or the fields of a `Sample`. It must end its own hung cases."""

    command: tuple[str, ...]
    settings: Mapping[str, str] = field(default_factory=dict)
    least_parts: int = 1
    has_one_sided: bool = True
    has_cold: bool = True

    def takes(self, row: Row, cold: bool) -> bool:
        case = row.case
        lacking = (case.one_sided and not self.has_one_sided) or (cold and not self.has_cold)
        return case.part_count >= self.least_parts and not lacking

    def run(self, rows: Sequence[Row], seconds: float, cold: bool) -> Outcomes:
        done = subprocess.run(
            [*self.command, str(seconds), "cold" if cold else "warm", *map(case_argument, rows)],
            env=environment(self.settings),
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        said = last_line(done.stderr) or "it printed no reason"
        outcomes: Outcomes = {row.id: f"status {done.returncode}: {said}" for row in rows}
        for line in done.stdout.splitlines():
            fields = json.loads(line)
            key = fields.pop("id")
            outcomes[key] = f"{fields['error']}: {said}" if "error" in fields else Sample(**fields)
        return outcomes


@dataclass(frozen=True)
class ByRanks:
    """Runs a program once for each count of ranks, which stands for "{ranks}" in its command."""

    program: Program

    def takes(self, row: Row, cold: bool) -> bool:
        return not cold

    def run(self, rows: Sequence[Row], seconds: float, cold: bool) -> Outcomes:
        outcomes: Outcomes = {}
        for ranks in sorted({row.case.senders for row in rows}):
            command = tuple(word.replace("{ranks}", str(ranks)) for word in self.program.command)
            alike = [row for row in rows if row.case.senders == ranks]
            outcomes |= replace(self.program, command=command).run(alike, seconds, cold)
        return outcomes


@dataclass(frozen=True)
class Perftest:
    """UCX's own benchmark, in the rows of small messages, where a harness's overhead would show.

    Its server listens on every interface, so it is for a private network namespace only.
    """

    program: Path
    settings: Mapping[str, str]

    PORT = 13337
    PATIENCE = 20

    def takes(self, row: Row, cold: bool) -> bool:
        case = row.case
        plain = case.test in ("latency", "stream") and case.part_count == case.senders == 1
        return plain and case.size <= 4 * KIB and not (cold or case.one_core)

    def run(self, rows: Sequence[Row], seconds: float, cold: bool) -> Outcomes:
        outcomes: Outcomes = {}
        for row in rows:
            try:
                outcomes[row.id] = self.measure(row, seconds)
            except (OSError, subprocess.SubprocessError) as error:
                outcomes[row.id] = str(error)
        return outcomes

    def measure(self, row: Row, seconds: float) -> Sample | str:
        bounces = row.case.test == "latency"
        # It takes a count and no time, so these are rough seconds for each iteration.
        pace = 10e-6 if row.transport in ("tcp", "tls") else 0.5e-6 if bounces else 0.05e-6
        count = max(1000, round(seconds / pace))
        cores = sorted(os.sched_getaffinity(0))[:2]
        common = [str(self.program), "-p", str(self.PORT), "-c"]
        test = ["-t", "tag_lat" if bounces else "tag_bw", "-s", str(row.case.size)]
        lengths = ["-n", str(count), "-w", str(count // 8)]
        with subprocess.Popen(
            [*common, str(cores[-1])],
            env=environment(self.settings),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as server:
            try:
                self.await_listening(server)
                client = subprocess.run(
                    [*common, str(cores[0]), "127.0.0.1", *test, *lengths, "-f", "-v"],
                    env=environment(self.settings),
                    capture_output=True,
                    text=True,
                    timeout=self.PATIENCE + 10 * seconds,
                    check=False,
                )
            finally:
                server.kill()
        # The last column is the whole run's messages a second, counting both directions.
        rates = re.findall(r"^[\d., ]+,\s*([\d.]+)\s*$", client.stdout, re.MULTILINE)
        if not rates:
            return f"status {client.returncode}: {last_line(client.stdout + client.stderr)}"
        round_trips = count if bounces else 0
        return Sample((count + round_trips) / float(rates[-1]), count, round_trips)

    def await_listening(self, server: "subprocess.Popen[bytes]") -> None:
        listening = re.compile(rf":{self.PORT:04X} 0+:0000 0A ")
        deadline = time.monotonic() + self.PATIENCE
        while not listening.search(Path("/proc/net/tcp").read_text()):
            if server.poll() is not None or time.monotonic() > deadline:
                raise OSError("ucx_perftest's server does not listen")
            time.sleep(0.005)

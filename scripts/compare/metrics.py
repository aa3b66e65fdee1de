"""What a run yields, and the figures that are made of it."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    """One timed run. Times are in seconds."""

    seconds: float
    messages: int
    round_trips: int = 0
    sender_cpu: float = 0
    receiver_cpu: float = 0
    extra_bytes: float = 0
    version: str = ""


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    higher_is_better: bool
    # From a sample, and the bytes in each of its messages.
    of: Callable[[Sample, int], float]


LATENCY = Metric("latency", "µs", False, lambda s, _: s.seconds / s.round_trips / 2 * 1e6)
ROUND_TRIP = Metric("round trip", "µs", False, lambda s, _: s.seconds / s.round_trips * 1e6)
CALL_TIME = Metric("time", "µs", False, lambda s, _: s.seconds / s.messages * 1e6)
CALLS = Metric("calls", "k/s", True, lambda s, _: s.messages / s.seconds / 1e3)
RATE = Metric("rate", "M/s", True, lambda s, _: s.messages / s.seconds / 1e6)
BANDWIDTH = Metric("bandwidth", "GB/s", True, lambda s, size: s.messages * size / s.seconds / 1e9)
SENDER_CPU = Metric("sender's CPU", "%", False, lambda s, _: s.sender_cpu / s.seconds * 100)
# As lanes_driver.py gives the times.
LOOP_SHARE = Metric("loop's share", "%", False, lambda s, _: s.sender_cpu / s.receiver_cpu * 100)
# Of the busier process.
CPU = Metric("CPU", "%", False, lambda s, _: max(s.sender_cpu, s.receiver_cpu) / s.seconds * 100)
# Of both processes together, so the pages that they share count twice.
MEMORY = Metric("memory", "MiB", False, lambda s, _: s.extra_bytes / 2**20)

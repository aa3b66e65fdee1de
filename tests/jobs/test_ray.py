"""Real Ray, in a network namespace of its own, since it listens on every address."""

import os
import sys
from pathlib import Path

import pytest
from namespaces import Network


def test_actors_pass_tensors_and_outlive_a_sender():
    with Network(unsupported=pytest.skip) as network:
        job = network.host("ray").start(
            sys.executable,
            Path(__file__).with_name("ray_job.py"),
            PYTHONPATH=os.environ["PYTHONPATH"],
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0,
            RAY_USAGE_STATS_ENABLED=0,
        )
        # Ray's own notices come between them.
        words = [line for line in job.output(240).splitlines() if line.isalpha()]
        assert words == ["passes", "collects", "aborts", "outlives"]

"""The parameter server, under torchrun."""

import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest
from namespaces import Network
from workers import TORCHRUN, on_workers

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/torch_parameter_server.py"
PATIENCE = 200


def check(output, transports):
    assert dict(re.findall(r"(trainer\d) took 150 steps, over (\w+)", output)) == transports
    before, after = map(float, re.search(r"loss from (\S+) to (\S+)", output).groups())
    assert before > 1
    assert after < 0.2


@on_workers(1)
def test_it_asks_for_torchrun(worker):
    os.environ.pop("RANK", None)
    with pytest.raises(SystemExit, match="start this program with torchrun"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_it_trains_on_one_host():
    command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4", EXAMPLE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    check(done.stdout, {"trainer1": "shm", "trainer2": "shm", "trainer3": "shm"})


def test_it_trains_across_two_hosts():
    shared = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=node1"]
    with Network(unsupported=pytest.skip) as network:
        hosts = network.host("node1"), network.host("node2")
        network.link(*hosts, "192.0.2.1/24", "192.0.2.2/24")
        hosts[0].set_names({"node1": ["192.0.2.1"]})
        # As Debian has it: the host's own name gives an address that no other can reach.
        hosts[1].set_names({"node1": ["192.0.2.1"], "node2": ["127.0.1.1"]})
        runs = [
            host.start(*TORCHRUN, *shared, f"--node-rank={n}", EXAMPLE, TENSORWIRE_SECRET="word")
            for n, host in enumerate(hosts)
        ]
        output = "".join(run.output(PATIENCE) for run in runs)
    check(output, {"trainer1": "shm", "trainer2": "tcp", "trainer3": "tcp"})

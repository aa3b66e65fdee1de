"""Where a worker listens, however that is written."""

import json
import os
import sys

import pytest
from namespaces import Network
from torch.distributed import rpc
from workers import PATIENCE, echo, listening, on_workers

CHOICES = """
import json, os, sys
from tensorwire_torch._address import default_address
def choose(names):
    os.environ["TP_SOCKET_IFNAME"] = names
    try:
        return default_address(True)
    except ValueError as error:
        return str(error)
print(json.dumps([choose(names) for names in sys.argv[1:]]))
"""
CALL = """
import sys, tensorwire_torch
from torch.distributed import rpc
rank = int(sys.argv[1])
options = tensorwire_torch.BackendOptions(init_method=f"file://{sys.argv[2]}")
rpc.init_rpc(f"worker{rank}", tensorwire_torch.BACKEND, rank, 2, options)
print(rpc.rpc_sync(1 - rank, abs, args=(-7,)))
rpc.shutdown()
"""


@pytest.fixture
def hosts():
    with Network(unsupported=pytest.skip) as network:
        network.require("ipv6")
        pair = network.host("node1"), network.host("node2")
        network.link(*pair, "2001:db8::1/64", "2001:db8::2/64")
        network.link(*pair, "fe80::1/64", "fe80::2/64")
        network.link(*pair, "2001:db8:1::1/64 192.0.2.1/24", "192.0.2.2/24")
        yield pair


def test_workers_talk_over_an_interface_with_ipv6_alone(hosts, tmp_path):
    runs = [
        host.start(sys.executable, "-c", CALL, rank, tmp_path / "store", TP_SOCKET_IFNAME="eth0")
        for rank, host in enumerate(hosts)
    ]
    assert [run.output(2 * PATIENCE) for run in runs] == ["7\n", "7\n"]


def test_the_first_usable_interface_is_taken_or_each_is_explained(hosts):
    hosts[0].ip("address add 2001:db8::9/64 dev eth0 preferred_lft 0", "link add bare type veth")
    expected = {
        " eth0\n": "[2001:db8::1]:0",
        "eth2": "192.0.2.1:0",
        "absent0, eth1 ,eth2,eth0": "192.0.2.1:0",
        "eth0 eth2": "[2001:db8::1]:0",
        " ": "127.0.0.1:0",
        "eth1": "eth1 has only a link-local",
        "bare": "bare has no IP address",
        "ETH0": "no interface 'ETH0', only lo, ",
    }
    chosen = json.loads(hosts[0].start(sys.executable, "-c", CHOICES, *expected).output(PATIENCE))
    for part, choice in zip(expected.values(), chosen, strict=True):
        assert part in choice
        assert choice == part or choice.startswith("TP_SOCKET_IFNAME")


@pytest.mark.parametrize("address", [("127.0.0.2", 0), " 127.0.0.2:0\n", None])
@on_workers(1)
def test_listen_takes_a_pair_a_path_or_text_with_spaces(worker, address):
    os.environ["TP_SOCKET_IFNAME"] = "absent0"
    worker.init(listen=address or worker.folder / "socket")
    assert listening() == ["0200007F"] if address else (worker.folder / "socket").is_socket()
    assert rpc.rpc_sync("worker0", echo, args=(1,)) == 1
    rpc.shutdown()

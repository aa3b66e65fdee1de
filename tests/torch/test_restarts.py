"""Groups that meet in a store where an earlier group has left its keys."""

import json
import socket
import subprocess
import sys

import pytest
from tensorwire_torch import _backend
from torch import distributed
from torch.distributed import rpc
from workers import PATIENCE, TORCHRUN, echo, on_workers

# Rank 1 dies the first time, once rank 0 has introduced itself. The second time it is rank 0 that
# comes late, so rank 1 finds the old introduction.
DIES_ONCE = """
import os, sys, pathlib, tensorwire_torch
from torch import distributed
from torch.distributed import rpc
rank, first = int(os.environ["RANK"]), not pathlib.Path(sys.argv[1]).exists()
store = distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if first and rank == 1:
    store.wait(["rpc_prefix_0/tensorwire/1/0"])
    pathlib.Path(sys.argv[1]).touch()
    os._exit(1)
if not first and rank == 0:
    store.wait(["rpc_prefix_0/tensorwire/1/1"])
options = tensorwire_torch.BackendOptions(rpc_timeout=30)
rpc.init_rpc(f"worker{rank}", tensorwire_torch.BACKEND, rank, 2, options)
print(f"rank {rank} got {rpc.rpc_sync(1 - rank, abs, args=(-7,))}\\n", end="", flush=True)
rpc.shutdown()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize(("rendezvous", "agents"), [("static", 1), ("c10d", 2)])
def test_torchrun_restarts_a_group_whose_worker_died_before_init(tmp_path, rendezvous, agents):
    """Of two agents, only the one whose worker died counts the restart."""
    command = [*TORCHRUN, f"--rdzv-backend={rendezvous}", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--max-restarts=1"]
    command += [f"--nnodes={agents}", f"--nproc-per-node={2 // agents}", "--no-python"]
    command += [sys.executable, "-c", DIES_ONCE, tmp_path / "died"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(agents)]
    try:
        output = "".join(run.communicate(timeout=3 * PATIENCE)[0] for run in runs)
    finally:
        for run in runs:
            run.terminate()
    assert [run.wait() for run in runs] == [0] * agents
    assert sorted(output.splitlines()) == ["rank 0 got 7", "rank 1 got 7"]


def meeting_store(worker):
    file = distributed.FileStore(f"{worker.folder}/rpc", -1)
    return distributed.PrefixStore("rpc_prefix_0/tensorwire", file)


def leave_keys(store, rank):
    """As a worker does that has been through every round, and failed in each."""
    for number in (1, 2, 3):
        store.set(f"{number}/{rank}", json.dumps({"name": "old", "error": "old", "nonce": rank}))
    store.set(f"seen/{rank}", "old")
    store.set(f"left/{rank}", "")


@on_workers(3)
def test_the_keys_of_every_round_are_passed_over(worker):
    store = meeting_store(worker)
    leave_keys(store, worker.rank)
    worker.tell(f"left{worker.rank}")
    worker.store.wait(["left0", "left1", "left2"])
    worker.init()
    assert rpc.rpc_sync((worker.rank + 1) % 3, echo, args=(1,)) == 1
    rpc.shutdown()


@on_workers(1)
def test_a_worker_of_which_there_are_only_old_keys_is_named_as_absent(worker):
    store = meeting_store(worker)
    leave_keys(store, 1)
    worker.size = 2
    with pytest.raises(RuntimeError, match=r"did not hear from ranks \[1\]"):
        worker.init(rpc_timeout=0.2)


class MeetingWithoutNonces(_backend.Meeting):
    """What docs/wire-format.md requires of a worker that has no nonce."""

    def gather(self, produce):
        self.rounds += 1
        keys = [f"{self.rounds}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps({"value": produce()}))
        return [json.loads(text)["value"] for text in self.store.multi_get(keys)]


@pytest.mark.parametrize("older", [0, 1])
@on_workers(3)
def test_a_worker_without_a_nonce_joins_the_group(worker, older):
    if worker.rank == older:
        _backend.Meeting = MeetingWithoutNonces
    worker.init()
    assert rpc.rpc_sync((worker.rank + 1) % 3, echo, args=(1,)) == 1
    rpc.shutdown()

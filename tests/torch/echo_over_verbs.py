"""An echo between two workers that may use RDMA alone. `./dev test torch-rdma` runs it."""

import os
import tempfile

import tensorwire_torch
import torch
from torch.distributed import rpc

SMALL, LARGE = torch.tensor([1, 2, 3]), torch.randint(2**62, (2**18,))


def echo(value):
    return value


def work(rank, store):
    options = tensorwire_torch.BackendOptions(init_method=f"file://{store}", rpc_timeout=300)
    rpc.init_rpc(f"worker{rank}", tensorwire_torch.BACKEND, rank, 2, options)
    if rank == 0:
        for tensor in (SMALL, LARGE):
            assert torch.equal(rpc.rpc_sync("worker1", echo, args=(tensor,)), tensor)
        metrics = tensorwire_torch.metrics()
        assert metrics["tensorwire.worker1.transport"] == "verbs", metrics
        assert int(metrics["tensorwire.worker1.verbs.bytes_received"]) == LARGE.nbytes, metrics
    rpc.shutdown()


os.environ["TENSORWIRE_TRANSPORTS"] = "verbs"
with tempfile.TemporaryDirectory() as folder:
    # Importing PyTorch twice would take minutes under emulation.
    torch.multiprocessing.start_processes(work, (f"{folder}/store",), 2, start_method="fork")

"""Makes every call of this release's RPC backend. It must keep passing as it is.

Its one argument is a folder to work in.
"""

import sys

import tensorwire_torch
import torch
from torch.distributed import rpc

options = tensorwire_torch.BackendOptions(
    listen="127.0.0.1:0",
    num_worker_threads=2,
    rpc_timeout=60,
    init_method=f"file://{sys.argv[1]}/store",
    device_maps={},
    devices=[],
)
assert isinstance(options, rpc.TensorPipeRpcBackendOptions)
assert options.listen == "127.0.0.1:0"
rpc.init_rpc("solo", tensorwire_torch.BACKEND, rank=0, world_size=1, rpc_backend_options=options)
assert rpc.rpc_sync("solo", torch.add, (torch.ones(2), 1)).tolist() == [2, 2]
metrics = tensorwire_torch.metrics()
assert (metrics["agent.thread_pool_size"], metrics["tensorwire.solo.transport"]) == ("2", "shm")
assert int(metrics["tensorwire.solo.inline.bytes_sent"]) > 0
assert int(metrics["tensorwire.solo.inline.bytes_received"]) > 0
rpc.shutdown()

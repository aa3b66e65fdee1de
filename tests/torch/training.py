"""Trains the same models on this backend and on gloo, and compares the weights.

As a program, it is one rank, and takes that from the environment as under torchrun.
"""

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def make_model(sparse):
    torch.manual_seed(0)
    layers = nn.Linear(16, 301), nn.Tanh(), nn.Linear(301, 301), nn.Tanh(), nn.Linear(301, 1)
    return nn.Sequential(nn.Embedding(50, 16, sparse=sparse), *layers)


def train(model):
    rank = distributed.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(rank)
    for _ in range(6):
        # So each rank's sparse gradient has another count.
        tokens = torch.randint(50, (3 + 4 * rank,))
        optimizer.zero_grad()
        (model(tokens).squeeze() - tokens / 50).square().mean().backward()
        optimizer.step()
    return model


def by_ddp(group):
    model = DistributedDataParallel(make_model(True), process_group=group, bucket_cap_mb=0.1)
    return list(train(model).parameters())


def by_fsdp(group):
    mesh = DeviceMesh.from_group(group, "cpu")
    model = make_model(False)
    for part in (model[1], model[3], model):
        fully_shard(part, mesh=mesh)
    return [weight.full_tensor() for weight in train(model).parameters()]


def compare_with_gloo():
    gloo = distributed.new_group(backend="gloo")
    for method in (by_ddp, by_fsdp):
        ours = method(distributed.group.WORLD)
        torch.testing.assert_close(ours, method(gloo))
        assert not any(map(torch.equal, ours, make_model(False).parameters()))


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("tensorwire")
    compare_with_gloo()
    distributed.destroy_process_group()
    print("the same weights")

"""Trains a small model with DistributedDataParallel, on Tensorwire in place of gloo.

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

STEPS = 200


def main() -> None:
    distributed.init_process_group("tensorwire")  # The one line that differs.
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, STEPS + 1):
        inputs = torch.randn(32, 8)  # Each rank has data of its own.
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, STEPS):
            mean = loss.detach()
            distributed.all_reduce(mean, distributed.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {mean:.4f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()

"""Trains a classifier on one parameter server, with every other process as a trainer.

    torchrun --standalone --nproc-per-node 4 torch_parameter_server.py

On two hosts, replace --standalone with `--nnodes 2 --node-rank N --master-addr HOST`.
With three trainers, the loss on held-out points falls from about 1.1 to under 0.2.
"""

import os
import sys
import threading

import tensorwire_torch
import torch
from torch import nn
from torch.distributed import autograd, rpc
from torch.nn.functional import cross_entropy

STEPS = 150
BATCH = 256


def draw_points(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points in the plane, and which of three rings each lies in."""
    points = torch.randn(count, 2)
    return points, torch.bucketize(points.norm(dim=1), torch.tensor([0.9, 1.5]))


class Server:
    def __init__(self) -> None:
        self.model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.lock = threading.Lock()

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        # Autograd keeps the weights of a forward pass for its backward pass. Between the two,
        # another trainer may step the optimiser, which changes the weights in place; the backward
        # pass would then fail with "modified by an inplace operation". So each pass has copies of
        # its own. Their gradients flow back to the originals, through `clone`, which keeps nothing.
        with self.lock:
            copies = {name: value.clone() for name, value in self.model.named_parameters()}
        hidden = nn.functional.linear(points, copies["0.weight"], copies["0.bias"]).relu()
        return nn.functional.linear(hidden, copies["2.weight"], copies["2.bias"])

    def step(self, context: int) -> None:
        gradients = autograd.get_gradients(context)
        with self.lock:
            for parameter in self.model.parameters():
                parameter.grad = gradients[parameter]
            self.optimizer.step()

    def loss(self) -> float:
        points, rings = draw_points(10_000)
        return float(cross_entropy(self.forward(points).detach(), rings))


server: Server


def find_server() -> Server:
    return server


def train(name: str) -> None:
    remote = rpc.remote("server", find_server).rpc_sync()
    for _ in range(STEPS):
        points, rings = draw_points(BATCH)
        with autograd.context() as context:
            loss = cross_entropy(remote.forward(points), rings)
            autograd.backward(context, [loss])
            remote.step(context)
    transport = tensorwire_torch.metrics()["tensorwire.server.transport"]
    print(f"{name} took {STEPS} steps, over {transport}\n", end="", flush=True)


def main() -> None:
    global server
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        sys.exit("RANK and WORLD_SIZE are not set: start this program with torchrun")
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    name = f"trainer{rank}" if rank else "server"
    torch.manual_seed(rank)
    if rank == 0:
        server = Server()  # Before init_rpc, since calls may come as soon as that returns.
        first_loss = server.loss()
    rpc.init_rpc(name, rank=rank, world_size=world_size, backend=tensorwire_torch.BACKEND)
    if rank != 0:
        train(name)
    rpc.shutdown()  # Waits for every trainer.
    if rank == 0:
        print(f"loss from {first_loss:.3f} to {server.loss():.3f}")


if __name__ == "__main__":
    main()

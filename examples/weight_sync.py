"""A trainer keeps rollout workers in step with distilgpt2. Workers may join and die at any time.

    python weight_sync.py trainer 127.0.0.1:7400
    python weight_sync.py worker 127.0.0.1:7400    # as many as you like

Each prints a step and a checksum of its weights. It needs `transformers`.
"""

import argparse
import contextlib
import zlib
from typing import Any

import tensorwire
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TEXT = "A pipe moves tensors from one process to another, by the fastest path that works."


def checksum(model: Any) -> str:
    total = 0
    for weight in model.parameters():
        total = zlib.crc32(weight.detach().numpy(), total)
    return f"{total:08x}"


def train(context: tensorwire.Context, address: str, steps: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    with tensorwire.Node(context, listen=address, name="trainer") as node:
        print("listening on", node.address, flush=True)
        for step in range(steps):
            ticket = node.publish({"step": step, "weights": model.state_dict()})
            for worker in node.peers():
                with contextlib.suppress(tensorwire.Error):  # It has died.
                    node.pipe(worker).send(metadata=ticket, timeout=1)
            print(step, checksum(model), flush=True)
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()  # The workers fetch meanwhile.
            node.withdraw(ticket)
            optimizer.step()


def work(context: tensorwire.Context, address: str) -> None:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    with tensorwire.Node(context) as node:
        node.add_peer("trainer", address)
        for message in node.pipe("trainer", timeout=120):
            try:
                update = node.fetch(message.metadata, framework="torch")
            except (tensorwire.RevokedError, ConnectionError):
                continue  # Too late for that step. The model is as it was.
            model.load_state_dict(update["weights"], assign=True)
            model.tie_weights()
            print(update["step"], checksum(model), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=("trainer", "worker"))
    parser.add_argument("address", help="the trainer's")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    with tensorwire.Context() as context:
        if arguments.role == "trainer":
            train(context, arguments.address, arguments.steps)
        else:
            work(context, arguments.address)


if __name__ == "__main__":
    main()

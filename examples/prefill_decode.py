"""One process reads a prompt with distilgpt2, and another takes its paged KV cache and writes on.

    python prefill_decode.py prefill 127.0.0.1:7400
    python prefill_decode.py decode 127.0.0.1:7400 --prompt "Once upon a time"
    python prefill_decode.py alone --prompt "Once upon a time"    # the same text, in one process

It needs `transformers`.
"""

import argparse
import random
from typing import Any

import tensorwire
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MODEL = "distilbert/distilgpt2"
BLOCKS = 64
BLOCK_TOKENS = 16


class PagedCache:
    """A block has some tokens' keys and values, for every layer and head."""

    def __init__(self, config: Any) -> None:
        head = config.n_embd // config.n_head
        self.pool = torch.zeros(BLOCKS, BLOCK_TOKENS, config.n_layer, 2, config.n_head, head)
        self.block_bytes = self.pool[0].nbytes

    @staticmethod
    def take_blocks(tokens: int) -> list[int]:
        """In no order, as in a server that has run for a while."""
        return random.sample(range(BLOCKS), -(-tokens // BLOCK_TOKENS))

    def store(self, cache: Any) -> list[int]:
        layers = [torch.stack([layer.keys[0], layer.values[0]]) for layer in cache.layers]
        by_token = torch.stack(layers).permute(3, 0, 1, 2, 4)
        blocks = self.take_blocks(len(by_token))
        for block, page in zip(blocks, by_token.split(BLOCK_TOKENS), strict=True):
            self.pool[block, : len(page)] = page
        return blocks

    def load(self, blocks: list[int], tokens: int) -> Any:
        cache = DynamicCache()
        layers = self.pool[blocks].flatten(0, 1)[:tokens].permute(1, 2, 3, 0, 4)
        for index, (keys, values) in enumerate(layers):
            cache.update(keys[None], values[None], index)
        return cache


def prefill(context: tensorwire.Context, address: str, model: Any) -> None:
    """Serves one decoder."""
    paged = PagedCache(model.config)
    listener = context.listen(address)
    print("listening on", listener.address, flush=True)
    with listener.accept() as pipe:
        token = pipe.expose(context.register(paged.pool))
        for request in pipe:
            output = model(request.tree("torch")["prompt"], use_cache=True)
            blocks = paged.store(output.past_key_values)
            pipe.send({"token": token, "blocks": blocks, "next": output.logits[:, -1:].argmax(-1)})


def decode(context: tensorwire.Context, address: str, model: Any, prompt: Any, count: int) -> Any:
    paged = PagedCache(model.config)
    own = paged.take_blocks(prompt.shape[1])
    with context.connect(address, timeout=120) as pipe:
        pipe.send({"prompt": prompt})
        reply = pipe.recv().tree("torch")
        blocks = (reply["blocks"], own)
        pipe.get(reply["token"], paged.pool, blocks=blocks, block_bytes=paged.block_bytes)
    cache, tokens = paged.load(own, prompt.shape[1]), [prompt, reply["next"]]
    for _ in range(count - 1):
        tokens.append(model(tokens[-1], past_key_values=cache).logits.argmax(-1))
    return torch.cat(tokens, dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=("prefill", "decode", "alone"))
    parser.add_argument("address", nargs="?", default="127.0.0.1:7400", help="the prefill's")
    parser.add_argument("--prompt", default="The fastest way to move a tensor is")
    parser.add_argument("--tokens", type=int, default=20, help="how many to write")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    with tensorwire.Context() as context, torch.no_grad():
        if arguments.role == "prefill":
            prefill(context, arguments.address, model)
        elif arguments.role == "decode":
            tokens = decode(context, arguments.address, model, prompt, arguments.tokens)
            print(tokenizer.decode(tokens[0]))
        else:
            tokens = model.generate(prompt, max_new_tokens=arguments.tokens, do_sample=False)
            print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()

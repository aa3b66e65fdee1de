"""How workers tell each other things before they can call each other."""

import itertools
import json
from collections.abc import Callable
from typing import Any

from torch import distributed


class Meeting:
    """Rounds on PyTorch's store. What fails at one worker is raised at all of them."""

    def __init__(self, store: distributed.Store, name: str, rank: int, size: int) -> None:
        self.store = distributed.PrefixStore("tensorwire", store)
        self.name = name
        self.rank = rank
        self.size = size
        self.rounds = 0

    def gather(self, produce: Callable[[], object]) -> list[Any]:
        """What `produce` gives at each worker, by rank."""
        self.rounds += 1
        keys = self.keys(self.rounds)
        failure = None
        try:
            own = json.dumps({"value": produce()})
        except Exception as error:
            failure = error
            own = json.dumps({"name": self.name, "error": str(error)})
        self.store.set(keys[self.rank], own)
        try:
            said = [json.loads(text) for text in self.store.multi_get(keys)]
        except RuntimeError as error:
            raise failure or self.explain_absence(keys, error) from None
        if failures := [one for one in said if "error" in one]:
            self.adjourn()
            name, text = failures[0]["name"], failures[0]["error"]
            raise failure or RuntimeError(f"init_rpc failed at {name!r}: {text!r}")
        return [one["value"] for one in said]

    def adjourn(self) -> None:
        """Keeps rank 0, which may host the store, until the others have read all that they need."""
        if self.rank != 0:
            self.store.set(f"left/{self.rank}", "")
            return
        others = [f"left/{rank}" for rank in range(1, self.size)]
        if others:
            self.store.wait(others)
        # torchrun keeps its store when it restarts the workers.
        for key in itertools.chain(others, *map(self.keys, range(1, self.rounds + 1))):
            self.store.delete_key(key)

    def keys(self, number: int) -> list[str]:
        return [f"{number}/{rank}" for rank in range(self.size)]

    def explain_absence(self, keys: list[str], error: RuntimeError) -> RuntimeError:
        try:
            absent = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
        except RuntimeError:
            absent = []
        if not absent:
            return error
        return type(error)(
            f"init_rpc did not hear from ranks {absent}. Every worker must be running, and use "
            f"this backend. The store said: {error}"
        )

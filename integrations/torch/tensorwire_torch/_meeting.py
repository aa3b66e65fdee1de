"""How workers tell each other things before they can call each other."""

import hashlib
import itertools
import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from torch import distributed

# Seconds between looks at the store, while it holds an earlier group's keys.
LONGEST_PAUSE = 0.25
# The keys of a worker that come after the first round. The numbers are rounds.
LATER_KEYS = (2, 3, "left")


class UnansweredError(RuntimeError):
    """Another worker could not be called. If any has a failure of its own, that is the cause."""


class Meeting:
    """Rounds on PyTorch's store. What fails at one worker is raised at all of them.

    torchrun keeps its store when it restarts a group, so any key may be a dead worker's. Its count
    of restarts is no help, since that differs between hosts. Each worker therefore deletes its
    later keys, and puts a nonce in its first. That round ends when all have seen the same nonces.
    """

    def __init__(self, store: distributed.Store, name: str, rank: int, size: int) -> None:
        self.store = distributed.PrefixStore("tensorwire", store)
        self.name = name
        self.rank = rank
        self.size = size
        self.rounds = 0

    def gather(self, produce: Callable[[], object]) -> list[Any]:
        """What `produce` gives at each worker, by rank."""
        self.rounds += 1
        failure = None
        try:
            own = {"value": produce()}
        except Exception as error:
            failure = error
            own = {"name": self.name, "error": str(error)}
            if isinstance(error, UnansweredError):
                own["unanswered"] = True
        try:
            said = self.convene(own) if self.rounds == 1 else self.exchange(own)
        except RuntimeError as error:
            raise failure or error from None
        if failures := [one for one in said if "error" in one]:
            self.adjourn()
            cause = min(failures, key=lambda one: "unanswered" in one)
            if "unanswered" in own and "unanswered" not in cause:
                failure = None
            name, text = cause["name"], cause["error"]
            raise failure or RuntimeError(f"init_rpc failed at {name!r}: {text!r}")
        return [one["value"] for one in said]

    def exchange(self, own: dict[str, object]) -> list[Any]:
        keys = self.keys(self.rounds)
        self.store.set(keys[self.rank], json.dumps(own))
        return [json.loads(text) for text in self.read(keys)]

    def convene(self, own: dict[str, object]) -> list[Any]:
        """The first round. A worker that has seen this one's nonce is alive, and its key is new."""
        for kind in LATER_KEYS:
            self.store.delete_key(f"{kind}/{self.rank}")
        # Not deleted: another worker may be reading it, which a store without libuv cannot bear.
        self.store.set(f"seen/{self.rank}", "")
        own = own | {"nonce": secrets.token_hex(8)}
        deadline = time.monotonic() + self.store.timeout.total_seconds()
        pause = 0.001
        while True:
            said = self.exchange(own)
            # A worker of the first release has no nonce, and is taken on trust.
            nonces = {rank: one["nonce"] for rank, one in enumerate(said) if "nonce" in one}
            digest = hashlib.sha256(json.dumps(nonces).encode()).hexdigest()
            self.store.set(f"seen/{self.rank}", digest)
            seen = zip(nonces, self.read([f"seen/{rank}" for rank in nonces]), strict=True)
            if not (behind := [rank for rank, text in seen if text != digest.encode()]):
                return said
            if time.monotonic() > deadline:
                raise distributed.DistStoreError(
                    f"{describe_absence(behind)} The store has only an earlier group's keys."
                )
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def read(self, keys: list[str]) -> list[bytes]:
        try:
            return list(self.store.multi_get(keys))
        except RuntimeError as error:
            raise self.explain_absence(keys, error) from None

    def adjourn(self) -> None:
        """Keeps rank 0, which may host the store, until the others have read all that they need."""
        if self.rank != 0:
            self.store.set(f"left/{self.rank}", "")
            return
        others = [f"left/{rank}" for rank in range(1, self.size)]
        if others:
            self.store.wait(others)
        kinds: list[int | str] = ["seen", *range(1, self.rounds + 1)]
        for key in itertools.chain(others, *map(self.keys, kinds)):
            self.store.delete_key(key)

    def keys(self, kind: int | str) -> list[str]:
        return [f"{kind}/{rank}" for rank in range(self.size)]

    def explain_absence(self, keys: list[str], error: RuntimeError) -> RuntimeError:
        try:
            absent = [int(key.partition("/")[2]) for key in keys if not self.store.check([key])]
        except RuntimeError:
            absent = []
        if not absent:
            return error
        return type(error)(f"{describe_absence(absent)} The store said: {error}")


def describe_absence(ranks: list[int]) -> str:
    return (
        f"init_rpc did not hear from ranks {ranks}. "
        "Every worker must be running, and use this backend."
    )

"""Makes PyTorch's own barriers fail in a forked child, where they would wait for ever.

The agent refuses a child's calls, but the leader of a barrier makes none until it has been called.
`rpc.shutdown()` starts with such a barrier, whose first step is to go through the workers' names.
"""

import os
from typing import NoReturn

from torch.distributed import rpc

# The names in this backend's latest group.
guarded: object = object()


class InheritedNames:
    def __iter__(self) -> NoReturn:
        raise RuntimeError(
            "a forked child cannot use the RPC agent that it inherited: make the call in the parent"
        )


def guard_barriers() -> None:
    global guarded
    guarded = rpc.api._ALL_WORKER_NAMES


def disown() -> None:
    if guarded == rpc.api._ALL_WORKER_NAMES:
        rpc.api._ALL_WORKER_NAMES = InheritedNames()


os.register_at_fork(after_in_child=disown)

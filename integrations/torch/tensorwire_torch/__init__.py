"""Backends for torch.distributed and torch.distributed.rpc, on Tensorwire.

torch.distributed.init_process_group("tensorwire")
rpc.init_rpc(name, rank=rank, world_size=n, backend=tensorwire_torch.BACKEND)
"""

import importlib.metadata
from typing import Any

from . import _build

# Under another PyTorch, loading the module could fail obscurely, or crash.
_build.check()

from . import _backend, _process_group  # noqa: E402
from ._backend import metrics  # noqa: E402
from ._options import BackendOptions  # noqa: E402

__all__ = ["BACKEND", "BackendOptions", "metrics"]
__version__ = importlib.metadata.version("tensorwire-torch")

BACKEND: Any

_backend.register()
_process_group.register()


def __getattr__(name: str) -> Any:
    # PyTorch makes a new enum whenever a backend is registered, and refuses the old one's members.
    if name == "BACKEND":
        return _backend.member()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

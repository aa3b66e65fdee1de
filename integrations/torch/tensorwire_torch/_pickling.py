"""Explains why PyTorch's pickler fails on a view of a DTensor, before the backend sees it.

Pickle takes a wrapper subclass apart, but PyTorch mistakes a view that starts past its first
element for a tensor with memory, and pickles its storage.
"""

from typing import Any

import torch
from torch.distributed import rpc


def reduce_storage(storage: Any) -> Any:
    try:
        return storage.__reduce__()
    except RuntimeError as error:
        if "invalid python storage" not in str(error):
            raise
        raise RuntimeError(
            "cannot send by RPC a tensor that owns no memory, such as a view of a DTensor or of "
            "another wrapper subclass: send the tensor that it wraps, which a DTensor's to_local() "
            "or full_tensor() gives"
        ) from error


def explain_missing_memory() -> None:
    for kind in (torch.TypedStorage, torch.UntypedStorage):
        rpc.internal._internal_rpc_pickler._register_reducer(kind, reduce_storage)

"""Copies that only a tensor's own framework can make."""

import importlib
import sys
from typing import Any

from tensorwire._core import Tensor
from tensorwire._errors import InvalidArgumentError


def _is_torch(tensor: object) -> bool:
    return "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor)


def contiguous_like(tensor: Any) -> Any:
    """Fresh memory to receive into, in place of a strided tensor."""
    is_numpy = "numpy" in sys.modules and isinstance(tensor, sys.modules["numpy"].ndarray)
    if not is_numpy and not _is_torch(tensor):
        raise InvalidArgumentError(
            "the tensor is not contiguous in C order, and is neither PyTorch's nor NumPy's"
        )
    strides = tensor.strides if is_numpy else tensor.stride()
    reach = 0
    for step, size in sorted(zip(map(abs, strides), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            raise InvalidArgumentError(
                "the tensor is broadcast or unfolded, so its elements may share memory"
            )
        reach += step * (size - 1)
    if is_numpy:
        return sys.modules["numpy"].empty(tensor.shape, tensor.dtype)
    return sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def copy_home(tensor: Any, stand_in: Any) -> None:
    if not _is_torch(tensor):
        tensor[...] = stand_in
        return
    torch = sys.modules["torch"]
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach().copy_(stand_in)
    if tensor.is_cuda:  # When a call returns, any stream may use the data.
        torch.cuda.current_stream(tensor.device).synchronize()


def copy_bytes(target: Tensor, source: Tensor) -> None:
    target, source = Tensor(target, dtype="uint8"), Tensor(source, dtype="uint8")
    if target.device == source.device == "cpu":
        memoryview(target).cast("B")[:] = memoryview(source).cast("B")
    else:
        view = importlib.import_module("torch").from_dlpack
        copy_home(view(target).view(-1), view(source).view(-1))

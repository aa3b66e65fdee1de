"""Prints, for Meson, the flags that compile against this interpreter's PyTorch, an empty line, and
the flags that link against it."""

import sys

import torch
from torch.utils import cpp_extension


def main() -> None:
    if not torch.distributed.is_available() or not torch.distributed.rpc.is_available():
        sys.exit(f"PyTorch {torch.__version__} was built without RPC")
    # These hold PyTorch's own pybind11, which no other release can stand in for.
    compiling = [f"-isystem{folder}" for folder in cpp_extension.include_paths()]
    compiling += ["-DUSE_DISTRIBUTED", "-DUSE_RPC", "-DNDEBUG"]
    folder = cpp_extension.library_paths()[0]
    linking = [f"{folder}/lib{name}.so" for name in ("torch_python", "torch_cpu", "c10")]
    print(*compiling, "", *linking, sep="\n")


if __name__ == "__main__":
    main()

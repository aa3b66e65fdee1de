"""Checks that the installed PyTorch is the one that the module was compiled for."""

from pathlib import Path

import torch
import torch.distributed.rpc

REMEDY = "pip install --no-build-isolation --force-reinstall --no-deps ./integrations/torch"


def check() -> None:
    record = Path(__file__).with_name("built_for.txt")
    if not record.exists():
        raise ImportError(f"tensorwire_torch in {record.parent} is not built. Run: {REMEDY}")
    built, installed = record.read_text(), f"{torch.__version__} {torch.version.git_version}"
    if built != installed:
        # The commit is named only where the releases are the same.
        if built.split()[0] != installed.split()[0]:
            built, installed = built.split()[0], installed.split()[0]
        raise ImportError(
            f"tensorwire_torch was built for PyTorch {built}, but {installed} is installed. "
            f"Build it again: {REMEDY}"
        )

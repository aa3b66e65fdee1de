"""Has Meson build the library and the module from this checkout, for the installed PyTorch.

It goes through setuptools because PyTorch brings that, so pip needs nothing more.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

try:
    import torch
except ImportError:
    sys.exit("tensorwire_torch is built for the installed PyTorch: give pip --no-build-isolation")

ROOT = Path(__file__).resolve().parents[2]
OPTIONS = (
    f"torch-python={sys.executable}",
    "default_library=static",
    "command=disabled",
    "examples=disabled",
    "tests=disabled",
    "unity=on",
)


def version() -> str:
    found = re.search(r"version: '(.+)'", (ROOT / "meson.build").read_text())
    assert found is not None
    return found[1]


def cuda_options() -> list[str]:
    """Names the headers that came with PyTorch, if any did. Meson looks for a toolkit itself."""
    found = [
        *Path(torch.__file__).parents[1].glob("nvidia/*/include/cudaTypedefs.h"),
        *Path(sys.base_prefix).glob("targets/*/include/cudaTypedefs.h"),
    ]
    return [f"cuda-headers={header.parent}" for header in found[:1]]


class BuildWithMeson(build_ext):  # type: ignore[misc, unused-ignore]
    user_options: ClassVar = [
        *build_ext.user_options,
        ("unity-size=", None, "how many sources to compile as one unit"),
    ]

    def initialize_options(self) -> None:
        super().initialize_options()
        self.unity_size = "14"

    def build_extension(self, ext: Extension) -> None:
        if missing := [name for name in ("meson", "ninja") if not shutil.which(name)]:
            sys.exit(f"tensorwire_torch needs {' and '.join(missing)}; see docs/pytorch.md")
        built_for = f"{torch.__version__} {torch.version.git_version}"
        chosen = (*OPTIONS, f"unity_size={self.unity_size}", *cuda_options())
        options = [f"-D{option}" for option in chosen]
        # Meson reads these once, so each set of them has a build of its own.
        variables = [os.environ.get(name, "").strip() for name in ("CXX", "CXXFLAGS", "LDFLAGS")]
        inputs = repr([built_for, torch.__file__, options, variables])
        key = hashlib.sha256(inputs.encode()).hexdigest()
        folder = Path(self.build_temp, key[:12])
        if not (folder / "build.ninja").exists():
            subprocess.run(["meson", "setup", *options, folder, ROOT], check=True)
        module = Path(self.get_ext_fullpath(ext.name))
        target = Path("integrations/torch", module.name)
        subprocess.run(["ninja", "-C", folder, target], check=True)
        module.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / target, module)
        module.with_name("built_for.txt").write_text(built_for)


setup(
    version=version(),
    ext_modules=[Extension("tensorwire_torch._core", sources=[])],
    cmdclass={"build_ext": BuildWithMeson},
)

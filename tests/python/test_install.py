"""Installs the package in each of three ways, into empty virtual environments."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# An interpreter that has pip, and that the system's compiler suits.
INSTALLER = os.environ.get("TENSORWIRE_INSTALLER", sys.executable)
# The first build then takes half as long, and ccache answers for the others.
QUICKLY = [
    f"--config-settings=setup-args=-D{option}" for option in ("optimization=0", "unity_size=200")
]
BUILD_SECONDS = 280
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|ssl|crypto|gcc_s|stdc\+\+)\.so")
USE = """
import importlib.metadata, tensorwire
assert tensorwire.__version__ == importlib.metadata.version("tensorwire")
with tensorwire.Context(secret="word") as context:
    listener = context.listen("127.0.0.1:0")
    pipe = context.connect(listener.address, timeout=20)
    pipe.send(b"tensor")
    assert bytes(listener.accept(timeout=20).recv(timeout=20).tensors[0]) == b"tensor"
"""


@pytest.fixture(scope="module")
def scratch(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("install")


def run(scratch: Path, *command: str | Path) -> str:
    environment = os.environ | {"TMPDIR": str(scratch), "CCACHE_BASEDIR": str(scratch)}
    environment.pop("PYTHONPATH", None)
    result = subprocess.run(
        command,
        cwd=scratch,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=BUILD_SECONDS,
        check=False,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def checkout(scratch: Path) -> Path:
    """A repository that holds the working tree as it is now."""
    copy = scratch / "checkout"
    listed = run(scratch, "git", "-C", ROOT, "ls-files", "-co", "--exclude-standard")
    for name in listed.splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)
    git = ["git", "-C", str(copy), "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(scratch, *git, *step)
    return copy


@pytest.mark.parametrize("way", ["wheel", "folder", "git"])
def test_an_installation_stands_alone(scratch: Path, checkout: Path, way: str) -> None:
    home = scratch / way
    run(scratch, INSTALLER, "-m", "venv", "--without-pip", home)
    pip = [INSTALLER, "-m", "pip", "--disable-pip-version-check", "--python", f"{home}/bin/python"]
    source = f"git+{checkout.as_uri()}" if way == "git" else checkout
    if way == "wheel":
        run(scratch, *pip, "wheel", *QUICKLY, "--wheel-dir", scratch, checkout)
        (source,) = scratch.glob("tensorwire-*.whl")
    run(scratch, *pip, "install", *QUICKLY, source)

    run(scratch, home / "bin/python", "-c", USE)
    perf = ["perf", "--size", "8", "--seconds", "0.05", "--verify"]
    run(scratch, home / "bin/tensorwire", *perf)
    (package,) = home.glob("lib/*/site-packages/tensorwire")
    assert (package / "py.typed").exists()
    assert (package / "_core.pyi").exists()
    for binary in (*package.glob("_core*.so"), package / "bin/tensorwire-command"):
        for name, file in re.findall(r"(\S+) => (\S+)", run(scratch, "ldd", binary)):
            assert SYSTEM_LIBRARIES.match(name) or Path(file).resolve().is_relative_to(package)

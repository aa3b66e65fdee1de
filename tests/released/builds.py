"""Today's build and each release's, as `./dev test released` leaves them."""

import contextlib
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from namespaces import Process

HERE = Path(__file__).resolve().parent
TODAYS_FOLDER = Path(os.environ["TENSORWIRE_BUILD"])
CXX = shlex.split(os.environ.get("CXX", "c++"))
# Only a compiler, or PyTorch, on a loaded machine comes near this.
PATIENCE = 180


@dataclass(frozen=True)
class Build:
    name: str
    source: Path
    folder: Path

    def __str__(self):
        return self.name

    @property
    def command(self):
        return self.folder / "perf/tensorwire"

    @property
    def library(self):
        return self.folder / "libtensorwire.so"

    def start(self, *command, **settings):
        """A context manager for a program that has this build's package, and stand-in GPUs."""
        usual = {
            "PYTHONPATH": self.folder / "python",
            "LD_LIBRARY_PATH": TODAYS_FOLDER / "tests/cuda/standin",
            "CUDA_VISIBLE_DEVICES": "0,1",
        }
        return contextlib.closing(Process(command, usual | settings))

    def run(self, *command, **settings):
        """The output of a program that must succeed."""
        with self.start(*command, **settings) as process:
            return process.output(PATIENCE)

    def compile(self, sources, program, compiler=CXX):
        """Builds a program on this build's headers and library."""
        flags = ["-std=c++20", f"-I{self.source}/include", f"-L{self.folder}", "-ltensorwire"]
        self.run(*compiler, *sources, *flags, "-Xlinker", f"-rpath={self.folder}", "-o", program)
        assert f"=> {self.library}" in self.run("ldd", program)
        return program

    def assert_python_loads_it(self):
        maps = self.run(sys.executable, "-c", "import tensorwire; print(*open('/proc/self/maps'))")
        assert f" {self.library}" in maps
        assert f" {self.folder}/python/tensorwire/_core" in maps


def address_of(server):
    line = server.read_line()
    assert line.startswith("listening on "), line
    return line.split()[-1]


TODAY = Build("today", HERE.parents[1], TODAYS_FOLDER)
RELEASES = [
    Build(folder.name, folder / "source", folder / "build")
    for folder in map(Path, os.environ["TENSORWIRE_TEST_RELEASES"].split(":"))
]

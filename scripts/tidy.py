"""Runs clang-tidy on the given files, many to a translation unit. Run it in the checkout's root.

clang-tidy spends most of its time in system headers, so files are checked together. A unit starts
as one Meson target, which the unity builds prove to compile as one. Units that are compiled alike
are then joined, unless they define the same name. One that fails to compile is split again.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

Flags = tuple[str, ...]

ROOT = Path.cwd()
# For files that the build does not compile, in folders where it compiles nothing.
DEFAULT_FLAGS: Flags = ("-std=c++20", "-Wall", "-Wextra", f"-I{ROOT / 'include'}")
# Enough to make the headers' share small, and few enough to keep every core busy.
MAX_FILES = 64
COMPILE_ERROR = re.compile(r"^(.+?):\d+:\d+: error: .*\[clang-diagnostic-error\]$", re.MULTILINE)
# What two files may not both have. Outside a class, clang-format starts these in the first column.
DEFINITION = re.compile(
    r"""^(using[ ]namespace)
      | ^INSTANTIATE_TEST_SUITE_P\((\s*\w*,\s*\w+)
      | ^(?!namespace|template|static_assert|[A-Z_]+\()  # A type, function or variable:
        [\w\[][^(={;\n]*? ([\w:]+) (?:[ ]final)? (?:[ ]:|[ ]?[\[({=])""",
    re.MULTILINE | re.VERBOSE,
)
# Search paths, and macros that hold a text: what one file needs does not change how another parses.
SHAREABLE = re.compile(r'-I|-isystem|-D\w+="')


def names_in(files: Iterable[Path]) -> set[str]:
    return {"".join(found) for file in files for found in DEFINITION.findall(file.read_text())}


@dataclass(frozen=True)
class Batch:
    files: list[Path]
    flags: Flags

    @cached_property
    def definitions(self) -> set[str]:
        return names_in(file for file in self.files if file.suffix != ".h")

    @cached_property
    def folders(self) -> set[Path]:
        return {file.parent for file in self.files}

    def hides_a_header_of(self, other: "Batch") -> bool:
        headers = (file for folder in other.folders - self.folders for file in folder.glob("*.h"))
        return not self.definitions.isdisjoint(names_in(headers))

    @cached_property
    def kind(self) -> tuple[str, Flags]:
        top = self.files[0].relative_to(ROOT).parts[0]
        return top, tuple(flag for flag in self.flags if not SHAREABLE.match(flag))

    def can_join(self, other: "Batch") -> bool:
        return (
            len(self.files) + len(other.files) <= MAX_FILES
            and self.kind == other.kind
            and self.definitions.isdisjoint(other.definitions)
            and not self.hides_a_header_of(other)
            and not other.hides_a_header_of(self)
        )


class Target(NamedTuple):
    name: str
    flags: Flags


def read_targets(build: Path) -> dict[Path, Target]:
    """The first target that compiles each source, with the flags that decide how that parses."""
    targets: dict[Path, Target] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        kept = []
        for word in shlex.split(entry["command"].replace(" -isystem ", " -isystem")):
            if word.startswith("-I"):
                folder = (build / word[2:]).resolve()
                if not folder.is_relative_to(build):
                    kept.append(f"-I{folder}")
            elif word.startswith(("-D", "-U", "-W", "-std=", "-isystem")):
                kept.append(word)
        flags = tuple(word for word in kept if word != "-Werror")
        target = Target(str(Path(entry["output"]).parent), flags)
        targets.setdefault((build / entry["file"]).resolve(), target)
    return targets


def plan(files: list[Path], targets: dict[Path, Target]) -> list[Batch]:
    # A folder's first target takes its headers.
    folder_targets = {source.parent: target for source, target in reversed(targets.items())}
    groups: dict[Target, list[Path]] = defaultdict(list)
    for file in sorted(files, key=lambda file: (file.suffix != ".h", file)):
        nearest = folder_targets.get(file.parent, Target(str(file.parent), DEFAULT_FLAGS))
        # A source that is not built may be a stand-in for one that is, with the same names.
        unbuilt = nearest if file.suffix == ".h" else nearest._replace(name=str(file))
        groups[targets.get(file, unbuilt)].append(file)

    batches: list[Batch] = []
    for (_, flags), group in groups.items():
        if group[0].is_relative_to(ROOT / "tests"):
            flags += (f"-I{ROOT}", f"-I{ROOT / 'tests'}")
        batch = Batch(group, flags)
        if other := next(filter(batch.can_join, batches), None):
            batches.remove(other)
            batch = Batch(other.files + group, tuple(dict.fromkeys(other.flags + flags)))
        batches.append(batch)
    return sorted(batches, key=lambda batch: -sum(file.stat().st_size for file in batch.files))


def check(batch: Batch) -> str:
    """Gives clang-tidy's complaints, or nothing."""
    with tempfile.TemporaryDirectory() as scratch:
        # Not --config-file, which would make the naming check judge every system header too.
        shutil.copy(ROOT / ".clang-tidy", scratch)
        unit = Path(scratch, "unit.cpp")
        unit.write_text("".join(f'#include "{file}"\n' for file in batch.files))
        extra = ["-ferror-limit=0", "-Wno-unknown-warning-option"]
        # Python 3.13 cannot tell that clang 14 has these.
        extra.append("-D_Py_USE_GCC_BUILTIN_ATOMICS=1")
        command = ["clang-tidy", "--quiet", str(unit), "--", *batch.flags, *extra]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode == 0:
        return ""
    broken = {Path(name) for name in COMPILE_ERROR.findall(run.stdout)}
    if not broken or len(batch.files) == 1:
        return run.stdout or run.stderr or f"clang-tidy ended with status {run.returncode}\n"
    apart = [file for file in batch.files[1:] if file in broken]
    apart = apart or batch.files[len(batch.files) // 2 :]
    rest = [file for file in batch.files if file not in apart]
    return check(replace(batch, files=rest)) + check(replace(batch, files=apart))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured Meson build folder")
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    files = [file.resolve() for file in arguments.files]
    batches = plan(files, read_targets(arguments.build.resolve()))
    clean = True
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for complaints in pool.map(check, batches):
            print(complaints, end="", flush=True)
            clean = clean and not complaints
    print(f"clang-tidy checked {len(files)} files in {len(batches)} batches")
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())

"""Runs clang-tidy on the given files, many to a translation unit. Run it in the checkout's root.

clang-tidy spends most of its time in system headers, so files of one top-level folder that are
compiled alike are checked together. Files whose private names clash are checked apart.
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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

Flags = tuple[str, ...]

ROOT = Path.cwd()
# For files that the build does not compile, in folders where it compiles nothing.
DEFAULT_FLAGS: Flags = ("-std=c++20", "-Wall", "-Wextra", f"-I{ROOT / 'include'}")
# Enough to make the headers' share small, and few enough to keep every core busy.
MAX_SOURCES = 16
COMPILE_ERROR = re.compile(r"^(.+?):\d+:\d+: error: .*\[clang-diagnostic-error\]$", re.MULTILINE)
MAIN = re.compile(r"^int main\(", re.MULTILINE)


@dataclass(frozen=True)
class Batch:
    files: list[Path]
    flags: Flags


def read_flags(build: Path) -> dict[Path, Flags]:
    """The flags that decide how each source parses, less those that only tell targets apart."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        kept = []
        for word in shlex.split(entry["command"].replace(" -isystem ", " -isystem")):
            if word.startswith("-I"):
                folder = (build / word[2:]).resolve()
                if not folder.is_relative_to(build):
                    kept.append(f"-I{folder}")
            elif word.startswith(("-D", "-U", "-W", "-std=", "-isystem")):
                kept.append(word)
        source = (build / entry["file"]).resolve()
        flags[source] = tuple(word for word in kept if word != "-Werror")
    return flags


def plan(files: list[Path], flags: dict[Path, Flags]) -> list[Batch]:
    folder_flags = {source.parent: value for source, value in flags.items()}
    batches = []
    groups: dict[tuple[str, Flags], list[Path]] = defaultdict(list)
    for file in sorted(files):
        own = flags.get(file) or folder_flags.get(file.parent, DEFAULT_FLAGS)
        if file.is_relative_to(ROOT / "tests"):
            own += (f"-I{ROOT}", f"-I{ROOT / 'tests'}")
        if MAIN.search(file.read_text()):
            batches.append(Batch([file], own))
        else:
            groups[file.relative_to(ROOT).parts[0], own].append(file)
    for (_, own), group in groups.items():
        headers = [file for file in group if file.suffix == ".h"]
        sources = [file for file in group if file.suffix != ".h"]
        count = len(sources) // (MAX_SOURCES + 1) + 1
        batches += [Batch(headers[i::count] + sources[i::count], own) for i in range(count)]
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
    batches = plan(files, read_flags(arguments.build.resolve()))
    clean = True
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for complaints in pool.map(check, batches):
            print(complaints, end="", flush=True)
            clean = clean and not complaints
    print(f"clang-tidy checked {len(files)} files in {len(batches)} batches")
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())

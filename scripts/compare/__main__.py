"""Measures Tensorwire beside UCX, TensorPipe and the host's bare limits, in interleaved rounds.

The shm- and tcp- rows also have the last release, given git history and no DEV_BRIEF.
The python- rows put its Python package beside gloo, pyzmq and multiprocessing.Pipe, and the
rpc- rows its backend for torch.distributed.rpc beside the stock one. The allreduce- rows put its
groups beside Open MPI, and the c10d rows its backend for torch.distributed beside gloo. The
paged-, server-, ray- and broadcast- rows are jobs in Python, beside NIXL, Mooncake, pyzmq and Ray.
The tls- rows are encrypted, and the lanes rows say how much of the work the loop does.
The status is 1 if a contestant failed. A missed target does not change it.
"""

import argparse
import re
import sys
from pathlib import Path

from .catalogue import CHECKPOINT_ROW, ROWS
from .charts import charts
from .checkpoint import with_file
from .contestants import (
    Interpreter,
    all_reduce_contestants,
    c10d_contestants,
    find_contestants,
    job_contestants,
    python_contestants,
    release_contestants,
    rpc_contestants,
)
from .measure import Options, measure, say
from .results import Results
from .tables import render


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev compare", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--rows", type=pattern, default="", metavar="REGEX", help="only the rows whose id matches")
    add(
        "--peers",
        type=pattern,
        default="",
        metavar="REGEX",
        help="beside Tensorwire, only those whose name matches, such as 'UCX 1.22 posix$|bare'",
    )
    add("--rounds", type=int, default=5, help="5 by default")
    add("--seconds", type=float, default=0.08, help="the length of each run; 0.08 by default")
    add(
        "--cold",
        action="store_true",
        help="rotate through more memory than the caches hold; for shm- and tcp- rows alone",
    )
    add(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help=f"a safetensors file for {CHECKPOINT_ROW}, in place of tensors of GPT-2's sizes",
    )
    add("--everyone", action="store_true", help="print every setting's figures, not only the best")
    add("--output", type=Path, metavar="FOLDER", help="write JSON, Markdown and SVG charts here")
    add("--report", type=Path, metavar="FILE.json", help="render saved results; measure nothing")
    add("--list", action="store_true", help="list the rows")
    # What ./dev has built, installed and arranged.
    add("--programs", type=Path, help=argparse.SUPPRESS)
    add("--release", type=Path, help=argparse.SUPPRESS)
    add("--ucx-prefix", type=Path, action="append", default=[], help=argparse.SUPPRESS)
    add("--python", type=Path, help=argparse.SUPPRESS)
    add("--python-path", default="", help=argparse.SUPPRESS)
    add("--gloo", action="store_true", help=argparse.SUPPRESS)
    add("--jobs", type=Path, help=argparse.SUPPRESS)
    add("--jobs-path", default="", help=argparse.SUPPRESS)
    add("--torch", type=Path, help=argparse.SUPPRESS)
    add("--torch-path", default="", help=argparse.SUPPRESS)
    add("--mpi", type=Path, help=argparse.SUPPRESS)
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 0 < arguments.seconds <= 3600:
        parser.error("--rounds must be at least 1, and --seconds above 0 and at most 3600")
    if not any(arguments.rows.search(row.id) for row in ROWS):
        parser.error("--rows matches no row; --list shows them")
    if not (arguments.programs or arguments.report or arguments.list):
        parser.error("run this through ./dev, which builds the programs")
    return arguments


def write_files(results: Results, folder: Path) -> None:
    files = charts(results)
    files["results.json"] = results.to_json() + "\n"
    files["results.md"] = render(results, markdown=True, everyone=True)
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8")
    say(f"wrote {', '.join(files)} to {folder}")


def main() -> int:
    arguments = parse_arguments()
    rows = [row for row in ROWS if arguments.rows.search(row.id)]
    if arguments.list:
        print("\n".join(f"{row.id:20}{row.title}" for row in rows))
        return 0
    checkpoint = arguments.checkpoint
    if checkpoint:
        try:
            rows = [with_file(row, checkpoint) if row.id == CHECKPOINT_ROW else row for row in rows]
        except ValueError as error:
            say(f"cannot use {checkpoint}: {error}")
            return 1
    # First, so that a bad folder does not cost a run.
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.report:
        try:
            results = Results.load(arguments.report)
        except (KeyError, TypeError, ValueError) as error:
            say(f"{arguments.report} holds no results: {error!r}")
            return 1
    else:
        found = []
        # Finding UCX takes time.
        if any(row.transport in ("shm", "tcp", "tls") for row in rows):
            found += find_contestants(arguments.programs, arguments.ucx_prefix, arguments.isolated)
        if arguments.release:
            found += release_contestants(arguments.release)
        if arguments.python:
            python = Interpreter(arguments.python, arguments.python_path, arguments.gloo)
            found += python_contestants(arguments.programs, python, checkpoint)
        if arguments.jobs:
            found += job_contestants(
                arguments.programs, arguments.jobs, arguments.jobs_path, arguments.isolated
            )
        if arguments.torch:
            found += rpc_contestants(arguments.torch, arguments.torch_path)
            found += c10d_contestants(arguments.torch, arguments.torch_path)
        found += all_reduce_contestants(arguments.programs, arguments.mpi)
        chosen = [
            one
            for one in found
            if one.name.startswith("Tensorwire") or arguments.peers.search(one.name)
        ]
        options = Options(arguments.rounds, arguments.seconds, arguments.cold)
        results = measure(rows, chosen, options)
        results.checkpoint = checkpoint.name if checkpoint else ""
    print(render(results, markdown=False, everyone=arguments.everyone), end="", flush=True)
    if arguments.output:
        write_files(results, arguments.output)
    return int(any(entry.errors for entry in results.entries))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as failure:
        sys.exit(f"compare: {failure}")

"""What the tests of the Python package share."""

import contextlib
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorwire

Pair = tuple[tensorwire.Pipe, tensorwire.Pipe]

# Only a failing test waits this long.
PATIENCE = 20
# Too many bytes to leave before the peer receives.
LARGE = 8 << 20

PRELUDE = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import asyncio, os, signal, threading, time
import tensorwire
from support import LARGE, PATIENCE, connected, cross, wait_until
"""


@contextlib.contextmanager
def connected(**options: Any) -> Iterator[Pair]:
    with (
        tensorwire.Context(name="near", **options) as near,
        tensorwire.Context(name="far", **options) as far,
    ):
        yield join(near, far)


def join(near: tensorwire.Context, far: tensorwire.Context) -> Pair:
    with far.listen("127.0.0.1:0") as listener:
        return near.connect(listener.address, timeout=PATIENCE), listener.accept(timeout=PATIENCE)


def cross(pair: Pair, tensors: Any, into: Any = None) -> tensorwire.Message:
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(pair[0].send, tensors, timeout=PATIENCE)
        message = pair[1].recv(into, timeout=PATIENCE)
        sent.result()
    return message


def wait_until(condition: Callable[[], object]) -> None:
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.001)


def script(text: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(text), *arguments]


def run_script(text: str) -> str:
    """Gives the output of a new interpreter, which must end well and without complaint."""
    run = subprocess.run(
        script(text), capture_output=True, text=True, timeout=PATIENCE, check=False
    )
    assert (run.returncode, run.stderr) == (0, ""), f"exit {run.returncode}: {run.stderr}"
    return run.stdout

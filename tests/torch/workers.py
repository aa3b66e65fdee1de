"""Runs a test's body in several processes."""

import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import tensorwire_torch
import torch
from torch import distributed
from torch.distributed import rpc

PATIENCE = 60
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# Importing PyTorch takes seconds, so each process is forked from one that has done so.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["preload"])


@dataclass
class Worker:
    rank: int
    size: int
    folder: Path

    def options(self, **options):
        options.setdefault("rpc_timeout", PATIENCE)
        return tensorwire_torch.BackendOptions(init_method=f"file://{self.folder}/rpc", **options)

    def init(self, options=None, backend=tensorwire_torch.BACKEND, **settings):
        options = options or self.options(**settings)
        rpc.init_rpc(f"worker{self.rank}", backend, self.rank, self.size, options)

    @functools.cached_property
    def store(self):
        """For the test's own signals."""
        return distributed.FileStore(f"{self.folder}/signals", -1)

    def tell(self, key, value=""):
        self.store.set(key, str(value))

    def hear(self, key):
        return self.store.get(key).decode()


def work(module, name, worker, arguments, line):
    try:
        torch.set_num_threads(1)
        getattr(importlib.import_module(module), name).body(worker, **arguments)
        gc.collect()
    except BaseException:
        line.send(traceback.format_exc())
        os._exit(1)


def on_workers(size, statuses=None):
    """The body takes a `Worker`. `statuses` has the exit status of each rank that is not 0."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            faults, line = processes.Pipe(duplex=False)
            with tempfile.TemporaryDirectory() as folder:
                where = body.__module__, body.__name__
                started = [
                    processes.Process(
                        target=work,
                        args=(*where, Worker(rank, size, Path(folder)), arguments, line),
                    )
                    for rank in range(size)
                ]
                try:
                    for process in started:
                        process.start()
                    for process in started:
                        ready = wait([faults, process.sentinel], 2 * PATIENCE)
                        assert ready, "a worker hangs"
                        if faults.poll():
                            pytest.fail(faults.recv(), pytrace=False)
                        process.join()
                finally:
                    for process in started:
                        process.kill()
            ended = {rank: one.exitcode for rank, one in enumerate(started) if one.exitcode}
            assert ended == (statuses or {})

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
        test.body = body
        return test

    return decorate


def python(*arguments, **settings):
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=PATIENCE
    )


def listening():
    """The IPv4 and IPv6 addresses on which this process listens, in the kernel's notation."""
    own = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = (row.split() for one in tables if one.exists() for row in one.read_text().splitlines())
    return [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def echo(value):
    return value


@rpc.functions.async_execution
def never(*_):
    return torch.futures.Future()

"""Workers that run out of threads, memory or file descriptors, and forked children."""

import ctypes
import os
import resource
import signal
import threading
import traceback
from pathlib import Path

import pytest
import torch
from tensorwire_torch import metrics
from torch.distributed import rpc
from workers import PATIENCE, echo, never, on_workers

GIB = 2**30
NO_THREAD = "cannot start a thread"


def allow_threads(count):
    """Makes each new thread's stack a gibibyte, and leaves address space for only so many."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    assert libc.pthread_attr_init(attributes) == 0
    assert libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(GIB)) == 0
    assert libc.pthread_setattr_default_np(attributes) == 0
    allow_memory(count * GIB + GIB * 3 // 4)


def allow_memory(more):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limit(resource.RLIMIT_AS, used + more)


def limit(kind, amount=None):
    most = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (most if amount is None else amount, most))


@pytest.mark.parametrize("threads", [0, 1, 2])
@on_workers(2)
def test_a_worker_that_cannot_start_its_threads_fails_init_and_can_try_again(worker, threads):
    start = rpc.api._init_rpc_states
    if worker.rank == 1:
        rpc.api._init_rpc_states = lambda agent: (allow_threads(threads), start(agent))
    with pytest.raises(RuntimeError, match=NO_THREAD):
        worker.init()
    rpc.api._init_rpc_states = start
    limit(resource.RLIMIT_AS)
    worker.folder /= "again"
    worker.folder.mkdir(exist_ok=True)
    worker.init()
    assert rpc.rpc_sync("worker1", echo, args=(1,)) == 1
    rpc.shutdown()


gate = threading.Event()


def wait_at_gate():
    assert gate.wait(PATIENCE)


@on_workers(2)
def test_a_worker_whose_threads_are_all_held_refuses_calls_and_ends_its_own(worker):
    worker.init()
    if worker.rank == 0:
        worker.hear("limited")
        *held, last = [rpc.rpc_async("worker1", wait_at_gate, timeout=20) for _ in range(12)]
        with pytest.raises(RuntimeError, match=f"worker1 could not take a request: .*{NO_THREAD}"):
            last.wait()
        worker.tell("refused")
        held[0].wait()
        worker.hear("freed")
        assert rpc.rpc_sync("worker1", echo, args=(2,)) == 2
    else:
        allow_threads(0)
        worker.tell("limited")
        worker.hear("refused")
        assert rpc.rpc_sync("worker0", echo, args=(1,)) == 1
        with pytest.raises(RuntimeError, match="RPC ran for more than"):
            rpc.rpc_sync("worker0", never, timeout=0.05)
        limit(resource.RLIMIT_AS)
        gate.set()
        worker.tell("freed")
    rpc.shutdown()


def untouched():
    return torch.empty(2 * GIB, dtype=torch.uint8)


@on_workers(2)
def test_a_message_that_there_is_no_memory_for_fails_that_call_alone(worker):
    worker.init()
    if worker.rank == 0:
        rpc.rpc_sync("worker1", allow_memory, args=(GIB,))
        with pytest.raises(RuntimeError, match="worker1 could not take a request: no room"):
            rpc.rpc_sync("worker1", echo, args=(untouched(),))
        rpc.rpc_sync("worker1", limit, args=(resource.RLIMIT_AS,))
        allow_memory(GIB)
        with pytest.raises(RuntimeError, match="RPC to worker1 failed: no room"):
            rpc.rpc_sync("worker1", untouched)
        assert rpc.rpc_sync("worker1", echo, args=(1,)) == 1
    rpc.shutdown()


@on_workers(3)
def test_a_first_call_that_finds_no_file_descriptor_can_be_made_again(worker):
    worker.init()
    if worker.rank == 0:
        limit(resource.RLIMIT_NOFILE, 3)
        try:
            with pytest.raises(RuntimeError, match=r"RPC to worker2 failed: .*open files"):
                rpc.rpc_sync("worker2", echo, args=(1,))
        finally:
            limit(resource.RLIMIT_NOFILE)
        assert rpc.rpc_sync("worker2", echo, args=(2,)) == 2
        worker.tell("done")
    worker.hear("done")
    rpc.shutdown()


def status_of_child(body):
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE // 3)
        try:
            body()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def use_the_inherited_agent():
    assert rpc.get_worker_info("worker1").id == 1
    for call in (
        lambda: rpc.rpc_sync("worker1", echo, args=(1,)),
        lambda: rpc.rpc_async("worker0", torch.neg, args=(torch.ones(1),)),
        lambda: rpc.remote("worker1", echo, args=(1,)),
        metrics,
        rpc.shutdown,
    ):
        with pytest.raises(RuntimeError, match="inherited"):
            call()


@on_workers(2)
def test_the_calls_of_a_forked_child_fail_and_its_parent_goes_on(worker):
    worker.init()
    assert status_of_child(use_the_inherited_agent) == 0
    assert status_of_child(lambda: rpc.shutdown(graceful=False)) == 0
    other = f"worker{1 - worker.rank}"
    assert rpc.rpc_sync(other, status_of_child, args=(use_the_inherited_agent,)) == 0
    rpc.shutdown()

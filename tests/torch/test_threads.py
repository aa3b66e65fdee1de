"""Handlers and callbacks that block, and chains of calls."""

import threading

import pytest
import torch
from tensorwire_torch import metrics
from torch.distributed import rpc
from workers import PATIENCE, echo, never, on_workers

THREADS = 6
meeting = threading.Barrier(THREADS, timeout=PATIENCE)
entered = threading.Semaphore(0)
gate = threading.Event()
finished = threading.Event()


def meet():
    return meeting.wait()


def wait_at_gate(value=None):
    entered.release()
    assert gate.wait(PATIENCE)
    return value


@on_workers(2)
def test_as_many_handlers_as_threads_run_at_once_even_after_quick_ones(worker):
    worker.init(num_worker_threads=THREADS)
    for _ in range(3 if worker.rank == 0 else 0):
        torch.futures.wait_all([rpc.rpc_async("worker1", echo, args=(n,)) for n in range(300)])
        places = torch.futures.wait_all([rpc.rpc_async("worker1", meet) for _ in range(THREADS)])
        assert sorted(places) == list(range(THREADS))
    rpc.shutdown()


def ask(peer, value):
    return rpc.rpc_sync(peer, echo, args=(value,))


@on_workers(3)
def test_a_reply_arrives_while_every_handler_waits_for_one(worker):
    worker.init(num_worker_threads=1)
    if worker.rank == 0:
        futures = [rpc.rpc_async("worker1", ask, args=("worker2", n)) for n in range(20)]
        assert torch.futures.wait_all(futures) == list(range(20))
    rpc.shutdown()


@on_workers(2)
def test_a_callback_that_blocks_holds_up_no_other_call(worker):
    worker.init()
    if worker.rank == 0:
        blocked = rpc.rpc_async("worker1", wait_at_gate).then(lambda _: wait_at_gate(5))
        rpc.rpc_sync("worker1", open_gate)
        assert entered.acquire(timeout=PATIENCE)
        assert ask("worker1", 1) == 1
        gate.set()
        assert blocked.wait() == 5
    rpc.shutdown()


def open_gate():
    gate.set()


def total(tensor):
    return int(tensor.sum())


@on_workers(2)
def test_a_busy_worker_takes_tensors_in_without_waiting_for_a_thread(worker):
    worker.init(num_worker_threads=1)
    if worker.rank == 0:
        tensor = torch.ones(2**23, dtype=torch.int32)
        rpc.rpc_async("worker1", wait_at_gate)
        futures = [rpc.rpc_async("worker1", total, args=(tensor,)) for _ in range(5)]
        worker.hear("arrived")
        tensor.zero_()
        worker.tell("changed")
        assert torch.futures.wait_all(futures) == [2**23] * 5
    else:
        while metrics()["agent.server_active_calls"] != "6":
            ask("worker0", 0)
        assert metrics()["agent.num_idle_threads"] == "0"
        worker.tell("arrived")
        worker.hear("changed")
        gate.set()
    rpc.shutdown()


@on_workers(1)
def test_a_call_times_out_while_callbacks_hold_every_thread(worker):
    worker.init(num_worker_threads=1)
    first = rpc.rpc_async("worker0", wait_at_gate)
    second = first.then(lambda _: rpc.rpc_sync("worker0", never, timeout=0.05))
    gate.set()
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        second.wait()
    rpc.shutdown()


def relay(hops):
    if hops == 0:
        finished.set()
    else:
        # Nobody waits for this, so each worker often has no call under way.
        rpc.rpc_async((rpc.get_worker_info().id + 1) % 3, relay, args=(hops - 1,))


@on_workers(3)
def test_a_graceful_shutdown_waits_for_calls_that_calls_have_made(worker):
    worker.init()
    if worker.rank == 1:
        relay(3000)
    rpc.shutdown()
    assert finished.is_set() == (worker.rank == 1)


@on_workers(2)
def test_a_thread_can_be_profiled_again_and_again(worker):
    worker.init(num_worker_threads=1)
    for _ in range(20 if worker.rank == 0 else 0):
        with torch.autograd.profiler_legacy.profile() as profile:
            rpc.rpc_sync("worker1", torch.neg, args=(torch.ones(1),))
        (remote,) = (event for event in profile.function_events if event.node_id == 1)
        assert remote.name.endswith("aten::neg")
    rpc.shutdown()

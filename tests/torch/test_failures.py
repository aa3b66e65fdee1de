"""Workers that die, freeze or leave, and strangers at the port."""

import os
import signal
import socket
import threading

import pytest
import torch
from namespaces import wait_until
from torch.distributed import rpc
from workers import PATIENCE, echo, never, on_workers, python

NO_SHUTDOWN = """
import os, sys, torch, tensorwire_torch
from torch.distributed import rpc
options = tensorwire_torch.BackendOptions(init_method=f"file://{sys.argv[1]}")
rpc.init_rpc("alone", tensorwire_torch.BACKEND, 0, 1, options)
@rpc.functions.async_execution
def never():
    return torch.futures.Future()
if (child := os.fork()) == 0:
    sys.exit(4)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
kept = rpc.remote("alone", torch.neg, args=(torch.ones(3),))
rpc.rpc_async("alone", never).then(lambda _: print("ended"))
sys.exit(3)
"""


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pid():
    return os.getpid()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@on_workers(4, statuses={2: -signal.SIGKILL})
def test_a_dead_worker_fails_the_calls_to_it_and_no_others(worker, transport):
    os.environ["TENSORWIRE_TRANSPORTS"] = transport
    worker.init(rpc_timeout=0)
    if worker.rank == 0:
        large = torch.zeros(2**23)
        doomed = [rpc.rpc_async("worker2", never), rpc.rpc_async("worker2", die)]
        doomed.append(rpc.rpc_async("worker2", never, args=(large,)))
        for future in doomed:
            with pytest.raises(RuntimeError, match="RPC to worker2 failed"):
                future.wait()
        worker.tell("dead")
    worker.hear("dead")
    # For rank 3 this is the first call.
    with pytest.raises(RuntimeError, match="RPC to worker2 failed"):
        rpc.rpc_sync("worker2", echo, args=(1,))
    for other in (0, 1, 3):
        assert rpc.rpc_sync(f"worker{other}", echo, args=(other,)) == other
    worker.tell(f"done{worker.rank}")
    worker.store.wait(["done0", "done1", "done3"])
    rpc.shutdown(graceful=False)


def hold(_rref):
    pass


@on_workers(3, statuses={2: -signal.SIGKILL})
def test_an_rref_of_a_dead_owner_harms_nobody_who_is_given_it(worker):
    log = worker.folder / f"log{worker.rank}"
    os.dup2(os.open(log, os.O_CREAT | os.O_WRONLY), 2)
    worker.init()
    if worker.rank == 0:
        rref = rpc.remote("worker2", echo, args=(1,))
        assert rref.to_here() == 1
        with pytest.raises(RuntimeError, match="RPC to worker2 failed"):
            rpc.rpc_sync("worker2", die)
        with pytest.raises(RuntimeError, match="RPC to worker2 failed"):
            rpc.remote("worker2", echo, args=(1,)).to_here()
        rpc.rpc_async("worker1", hold, args=(rref,))
        # PyTorch gives up on the owner after about ten seconds.
        wait_until(lambda: "max retries" in (worker.folder / "log1").read_text(), "its retries")
        assert rpc.rpc_sync("worker1", echo, args=(2,)) == 2
        worker.tell("done")
    worker.hear("done")
    rpc.shutdown(graceful=False)


@on_workers(2, statuses={1: -signal.SIGKILL})
def test_a_frozen_worker_is_lost_after_the_peer_timeout(worker):
    os.environ["TENSORWIRE_PEER_TIMEOUT"] = "2"
    worker.init(rpc_timeout=0)
    if worker.rank == 1:
        threading.Event().wait()
    frozen = rpc.rpc_sync("worker1", pid)
    os.kill(frozen, signal.SIGSTOP)
    with pytest.raises(RuntimeError, match=r"timeout \(100 ms\): worker1"):
        rpc.rpc_sync("worker1", never, timeout=0.1)
    with pytest.raises(RuntimeError, match="RPC to worker1 failed"):
        rpc.rpc_sync("worker1", never)
    os.kill(frozen, signal.SIGKILL)
    rpc.shutdown(graceful=False)


@pytest.mark.parametrize("victim", [0, 2])
@on_workers(3)
def test_a_death_ends_the_others_wait_to_shut_down(worker, victim):
    worker.init()
    if worker.rank == victim:
        worker.store.wait([f"ready{rank}" for rank in range(3) if rank != victim])
        os._exit(0)
    worker.tell(f"ready{worker.rank}")
    with pytest.raises(RuntimeError, match=f"RPC to worker{victim} failed"):
        rpc.api._get_current_rpc_agent().join(shutdown=True)
    worker.tell(f"done{worker.rank}")
    worker.store.wait([f"done{rank}" for rank in range(3) if rank != victim])
    rpc.shutdown(graceful=False)


@on_workers(1)
def test_shutting_down_at_once_fails_the_calls_under_way(worker):
    worker.init()
    errors = []

    def note(future):
        with pytest.raises(RuntimeError) as caught:
            future.wait()
        errors.append(str(caught.value))

    rpc.rpc_async("worker0", never).then(note)
    with pytest.raises(RuntimeError, match="timed out waiting for the calls of worker0"):
        rpc.shutdown(timeout=0.05)
    (error,) = errors
    assert "worker0 has shut RPC down" in error


stopped = threading.Event()


def shut_down():
    rpc.api._get_current_rpc_agent().shutdown()
    stopped.set()


@on_workers(2)
def test_a_handler_may_shut_its_own_worker_down(worker):
    worker.init()
    if worker.rank == 0:
        with pytest.raises(RuntimeError, match="RPC to worker1 failed"):
            rpc.rpc_sync("worker1", shut_down)
    else:
        assert stopped.wait(PATIENCE)
    rpc.shutdown(graceful=False)


def test_a_program_and_its_forked_child_may_exit_without_shutting_down(tmp_path):
    done = python(NO_SHUTDOWN, tmp_path / "store")
    assert (done.returncode, done.stdout) == (3, "ended\n"), done.stderr


@on_workers(1)
def test_an_http_request_at_the_port_does_no_harm(worker):
    worker.init(listen=f"unix:{worker.folder}/port")
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.settimeout(PATIENCE)
        stranger.connect(f"{worker.folder}/port")
        stranger.sendall(b"GET /metrics HTTP/1.1\r\nHost: worker\r\n\r\n")
        while stranger.recv(4096):
            pass
    assert rpc.rpc_sync("worker0", echo, args=(1,)) == 1
    rpc.shutdown()

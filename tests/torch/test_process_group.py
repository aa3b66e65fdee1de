"""The backend of torch.distributed, where PyTorch's own tests do not reach."""

import gc
import importlib
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import training
from namespaces import Network
from torch import distributed as dist
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from workers import PATIENCE, TORCHRUN, listening, on_workers

EXAMPLE = Path(__file__).parents[2] / "examples/ddp.py"


def join(worker, backend="tensorwire", seconds=PATIENCE):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if backend == "gloo" else ""
    dist.init_process_group(
        backend,
        f"file://{worker.folder}/group",
        timedelta(seconds=seconds),
        worker.size,
        worker.rank,
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return worker.rank


def test_the_example_runs_under_torchrun_with_no_import():
    assert "import tensorwire" not in EXAMPLE.read_text()
    command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", EXAMPLE]
    run = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, check=True)
    assert run.stdout.splitlines()[-1] == "step 200: loss 0.0000"
    assert "tensorwire" not in run.stderr


@on_workers(3)
def test_ddp_and_fsdp_train_to_gloos_weights(worker):
    join(worker, "cpu:tensorwire")
    assert set(listening()) == {"0100007F"}
    training.compare_with_gloo()
    dist.destroy_process_group()


def test_they_do_so_across_two_hosts():
    with Network(unsupported=pytest.skip) as network:
        hosts = network.host("node1"), network.host("node2")
        network.link(*hosts, "192.0.2.1/24", "192.0.2.2/24")
        for host in hosts:
            host.set_names({"node1": ["192.0.2.1"], "node2": ["192.0.2.2"]})
        common = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": 29500, "WORLD_SIZE": 3}
        common |= {"PYTHONPATH": os.environ["PYTHONPATH"]}
        ranks = [
            hosts[rank // 2].start(sys.executable, training.__file__, RANK=rank, **common)
            for rank in range(3)
        ]
        assert [rank.output(3 * PATIENCE) for rank in ranks] == ["the same weights\n"] * 3


@on_workers(3)
def test_every_dtype_and_operation(worker):
    rank = join(worker)
    whole = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
    op = dist.ReduceOp
    for dtype in [*whole, torch.float16, torch.bfloat16, torch.float32, torch.float64]:
        wanted = {op.SUM: 12, op.AVG: 4, op.PRODUCT: 60, op.MIN: 3, op.MAX: 5}
        wanted |= {op.BAND: 0, op.BOR: 7, op.BXOR: 2} if dtype in whole else {}
        for how, value in wanted.items():
            for count in (3, 40_001):
                tensor = torch.full((count,), rank + 3, dtype=dtype)
                dist.all_reduce(tensor, how)
                assert torch.equal(tensor, torch.full_like(tensor, value)), (dtype, how)
    flags = torch.tensor([rank == 1, False])
    dist.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 0]
    given, part = torch.ones(6), torch.empty(2)
    dist.reduce_scatter_tensor(part, given, dist._make_nccl_premul_sum(0.5))
    assert (part.tolist(), given.sum()) == ([1.5, 1.5], 6)
    small = torch.full((4,), rank).to(torch.float8_e5m2)
    dist.broadcast(small, 2)
    assert small.float().tolist() == [2] * 4


@on_workers(2)
def test_strided_and_aliased_tensors(worker):
    rank = join(worker)
    base = torch.arange(24.0).reshape(4, 6)
    for asynchronous in (False, True):
        with torch.inference_mode(asynchronous):
            tensor = base * (rank + 1)
            # The ranks' layouts differ.
            view = tensor[:, ::2] if rank else tensor[:, ::2].t().contiguous().t()
            work = dist.all_reduce(view, async_op=asynchronous)
        if work:
            work.get_future().wait()
        assert torch.equal(view, 3 * base[:, ::2])
        assert torch.equal(tensor[:, 1::2], (rank + 1) * base[:, 1::2])
    columns = torch.empty(4, 2)
    dist.all_gather(list(columns.t()), base[:, rank])
    assert torch.equal(columns, base[:, :2])
    dist.broadcast(torch.ones(1).expand(4) if rank == 0 else columns[:, 0], 0)
    assert rank == 0 or columns[:, 0].tolist() == [1] * 4
    both = torch.arange(4.0) + 4 * rank
    dist.all_to_all_single(both, both)
    assert both.tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]][rank]
    dist.reduce_scatter_tensor(both[:2], both)
    assert both[:2].tolist() == [[2, 4], [10, 12]][rank]
    dist.all_gather_into_tensor(both, both[2 * rank : 2 * rank + 2])
    assert both.tolist() == [2, 4, 6, 7]
    dist.send(base.t(), 1) if rank == 0 else dist.recv((landed := torch.zeros(4, 6)).t(), 0)
    assert rank == 0 or torch.equal(landed, base)


@on_workers(3)
def test_sparse_tensors_of_any_counts(worker):
    rank = join(worker)
    dense = [torch.zeros(5, 2) for _ in range(3)]
    dense[1][[0, 3]] = 1
    dense[2][[3, 4, 1]] = 2
    tensor = dense[rank].to_sparse(1)
    dist.all_reduce(tensor)
    assert torch.equal(tensor.to_dense(), sum(dense))
    with pytest.raises(dist.DistBackendError, match=r"disagree.*\[6, 2\]"):
        dist.all_reduce(torch.ones(5 + (rank == 1), 2).to_sparse(1))
    dist.barrier()


@on_workers(4)
def test_dtensor_pipelining_and_checkpoints(worker):
    rank = join(worker)
    mesh = init_device_mesh("cpu", (2, 2))
    whole = torch.arange(35.0).reshape(5, 7)
    spread = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    assert torch.equal(spread.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    assert torch.equal((spread @ spread.t()).full_tensor(), whole @ whole.t())

    checkpoint.save({"weights": spread}, checkpoint_id=worker.folder / "saved")
    loaded = {"weights": distribute_tensor(torch.zeros(5, 7), mesh, [Replicate(), Shard(0)])}
    checkpoint.load(loaded, checkpoint_id=worker.folder / "saved")
    assert torch.equal(loaded["weights"].full_tensor(), whole)

    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 4) for _ in range(4)]
    inputs, targets = torch.randn(8, 4), torch.randn(8, 4)
    loss = torch.nn.functional.mse_loss
    (wanted,) = torch.autograd.grad(
        loss(torch.nn.Sequential(*layers)(inputs), targets), layers[rank].weight
    )
    schedule = Schedule1F1B(PipelineStage(layers[rank], rank, 4, torch.device("cpu")), 4, loss)
    schedule.step(*[inputs][: rank == 0], target=targets if rank == 3 else None)
    torch.testing.assert_close(layers[rank].weight.grad, wanted)


@on_workers(2)
def test_a_hook_may_wait_for_collectives_inside_a_futures_callback(worker):
    join(worker)
    model = DistributedDataParallel(training.make_model(False))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    weight = training.train(model).module[3].weight.detach()
    theirs = weight.clone()
    dist.broadcast(theirs, 0)
    assert torch.equal(weight, theirs)


@on_workers(2)
def test_ddps_own_error_reaches_the_user_and_hangs_nobody(worker):
    rank = join(worker)
    layer = torch.nn.Linear(2, 2)
    model = DistributedDataParallel(torch.nn.Sequential(layer, torch.nn.Linear(2, 2)))
    loss = model(torch.ones(2)).sum()
    if rank == 0:
        model.module[1].bias.sum().backward()
        with pytest.raises(RuntimeError, match=r"marked as ready twice|ready only once"):
            loss.backward()
        dist.destroy_process_group()
        return
    with pytest.raises(RuntimeError, match=r"rank 0 \(.*\) closed the group"):
        _ = loss.backward(), dist.barrier()


@on_workers(3)
def test_a_disagreement_is_an_error_and_no_wrong_sum(worker):
    rank = join(worker)
    with pytest.raises(dist.DistBackendError, match=r"disagree.*float32.*rank 2 .*int32"):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 2 else torch.float32))


@on_workers(3)
def test_a_timeout_names_the_rank_that_is_late(worker):
    rank = join(worker)
    group = dist.new_group([1, 2], timedelta(seconds=PATIENCE))
    if rank == 2:
        worker.hear("failed")
    elif rank == 1:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.1), group)
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        with pytest.raises(RuntimeError, match=r"rank 1 \(global rank 2, .*\) had not called it"):
            work.get_future().wait()
        worker.tell("failed")
    dist.barrier()


@on_workers(3, {1: -signal.SIGKILL})
def test_survivors_name_the_dead_and_shrink(worker):
    rank = join(worker)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 \(.*\) was lost"):
        dist.all_reduce(torch.ones(1 << 20))
    dist.shrink_group([1])
    tensor = torch.tensor([rank])
    dist.all_reduce(tensor)
    assert (dist.get_world_size(), tensor.item()) == (2, 2)


@on_workers(2)
def test_work_that_is_dropped_or_only_polled_goes_on(worker):
    rank = join(worker)
    if rank == 1:
        worker.hear("dropped")
    dist.all_reduce(torch.ones(1 << 18), async_op=True)
    gc.collect()
    worker.tell("dropped")
    tensor = torch.ones(3)
    work = dist.all_reduce(tensor, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert work.result()[0].tolist() == [2] * 3
    dist.all_reduce(tensor, async_op=True)
    dist.destroy_process_group()
    assert tensor.tolist() == [4] * 3
    worker.tell(f"left{rank}")
    worker.hear(f"left{1 - rank}")
    store = dist.FileStore(f"{worker.folder}/kept", -1)
    for _ in range(2):
        dist.init_process_group("tensorwire", store=store, rank=rank, world_size=2)
        dist.barrier()
        dist.destroy_process_group()


@on_workers(1)
def test_mistakes_are_refused_and_a_forked_child_does_not_hang(worker):
    join(worker)
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    for call, text in (
        (lambda: dist.all_reduce(freed), "freed"),
        (lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND), "cannot be reduced"),
        (lambda: dist.all_gather_into_tensor(torch.ones(3), torch.ones(2)), "3 elements"),
        (lambda: dist.all_to_all_single(torch.ones(2), torch.ones(2), [3], [2]), "split sizes"),
    ):
        with pytest.raises(RuntimeError, match=text):
            call()
    if (child := os.fork()) == 0:
        with pytest.raises(RuntimeError, match="forked child"):
            dist.barrier()
        dist.destroy_process_group()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


@on_workers(2)
def test_a_copy_back_is_unknown_to_autograd_and_never_waits_for_the_gil(worker):
    rank = join(worker)
    weight = torch.full((2, 3), float(rank)).t()
    with torch.inference_mode():
        frozen = weight.clone(memory_format=torch.preserve_format)
    expanded = torch.full((1,), float(rank)).expand(4)
    for tensor in (weight, frozen, expanded):
        dist.broadcast(tensor, 1)
        assert tensor.min() == 1
    assert weight._version == 0
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        for _ in range(50):
            work = dist.all_reduce(torch.ones(64, 64).t(), async_op=True)
            while not work.is_completed():
                work.get_future()


@on_workers(2)
def test_callbacks_of_one_group_may_wait_for_another(worker):
    join(worker)
    other = dist.new_group()
    gate = torch.futures.Future()
    held = [
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: gate.wait())
        for _ in range(4 * worker.rank)
    ]
    for _ in range(4 - len(held)):
        time.sleep(0.05)
        dist.all_reduce(torch.ones(1))
    last = dist.all_reduce(torch.ones(1), group=other, async_op=True).get_future()
    gate.set_result(last.wait()[0].item())
    assert [future.wait() for future in held] == [2.0] * len(held)


@on_workers(2)
def test_the_timeout_of_a_receive_starts_when_it_is_waited_for(worker):
    rank = join(worker)
    brief = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 0:
        signal_ = torch.zeros(1)
        standing = dist.irecv(signal_, 1, group=brief)
        dist.barrier()
        standing.wait()
        assert signal_.item() == 1
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.recv(signal_, 1, group=brief)
    else:
        time.sleep(1.3)
        dist.send(torch.ones(1), 0, group=brief)
        dist.barrier()
    dist.barrier()


def test_the_package_has_a_version_and_needs_no_fmt_or_libsodium():
    package = importlib.import_module("tensorwire_torch")
    assert package.__version__[0].isdigit()
    needed = subprocess.check_output(["readelf", "--dynamic", package._core.__file__], text=True)
    assert "libtorch_cpu" in needed
    assert "libfmt" not in needed
    assert "libsodium" not in needed

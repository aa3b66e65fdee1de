"""Tensors that claim memory that they do not have, as arguments and as replies."""

import functools

import pytest
import torch
from torch import distributed
from torch._subclasses import FakeTensorMode
from torch.distributed import rpc
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor
from workers import echo, on_workers

# Large enough that a read of the missing memory faults, and that a view is copied.
SHAPE = (512, 512)
FREED = "storage has been freed or shrunk"
WRAPPED = r"owns no memory.*to_local\(\).*full_tensor\(\)"
TRANSFORMED = "torch.func"


def freed(tensor, part=echo, left=0):
    part(tensor).untyped_storage().resize_(left)
    return tensor


def dense():
    return torch.ones(SHAPE)


@functools.cache
def dtensor():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    return distribute_tensor(dense(), init_device_mesh("cpu", (1,)), [Replicate()])


def by_channel():
    scales, zeros = torch.ones(512, dtype=torch.double), torch.zeros(512, dtype=torch.long)
    return torch.quantize_per_channel(dense(), scales, zeros, 0, torch.qint8)


def fake(tensor):
    return FakeTensorMode().from_tensor(tensor)


def escaped(transform):
    """What a function is given under the transform."""
    given = []
    transform(lambda tensor: given.append(tensor) or tensor.sum())(dense())
    return given[0]


# These travel as they are in every kind of call.
PLAIN = {
    "freed view": (lambda: freed(dense()[2:4]), FREED),
    "shrunk": (lambda: freed(dense().t(), left=8), FREED),
    "freed quantized": (
        lambda: freed(torch.quantize_per_tensor(dense(), 1.0, 0, torch.qint8)),
        FREED,
    ),
    "freed by channel": (lambda: freed(by_channel()), FREED),
    "freed scales": (lambda: freed(by_channel(), torch.Tensor.q_per_channel_scales), FREED),
    "freed values": (lambda: freed(dense().to_sparse(), torch.Tensor._values), FREED),
    "freed indices": (lambda: freed(dense().to_sparse(), torch.Tensor._indices), FREED),
    "meta": (lambda: dense().to("meta")[2:4], "on meta"),
    "functional": (lambda: torch._to_functional_tensor(dense())[2:4], TRANSFORMED),
    "functionalized": (lambda: escaped(torch.func.functionalize), TRANSFORMED),
}
# PyTorch itself cannot make a reply of these.
ARGUMENTS = {
    "freed rows": (lambda: freed(dense().to_sparse_csr(), torch.Tensor.crow_indices), FREED),
    "nested": (lambda: torch.nested.nested_tensor([dense(), dense()[1:]]), "nested"),
    "mkldnn": (lambda: dense().to_mkldnn(), "MKL-DNN"),
    "batched": (lambda: escaped(torch.func.vmap), TRANSFORMED),
    "differentiated": (lambda: escaped(torch.func.grad), TRANSFORMED),
}
# Python's pickle takes these apart, but an operator or TorchScript is given them as they are.
SUBCLASSES = {
    "DTensor": (dtensor, WRAPPED),
    "DTensor's slice": (lambda: dtensor()[2:4], WRAPPED),
    "DTensor's transpose": (lambda: dtensor().t(), WRAPPED),
    "wrapper's view": (lambda: TwoTensor(dense(), dense())[2:], WRAPPED),
    "fake": (lambda: fake(dense())[2:4], "fake"),
    "fake sparse": (lambda: fake(dense().to_sparse()), "fake"),
    "jagged": (lambda: torch.nested.nested_tensor([dense()], layout=torch.jagged), "nested"),
    "freed parameter": (lambda: freed(torch.nn.Parameter(dense())), FREED),
}


def make(name):
    return (PLAIN | ARGUMENTS | SUBCLASSES)[name][0]()


@torch.jit.script
def count(tensor: torch.Tensor) -> int:
    return tensor.numel()


@torch.jit.script
def value_of(rref: rpc.RRef[torch.Tensor]) -> torch.Tensor:
    return rref.local_value()


@pytest.mark.parametrize("name", PLAIN | ARGUMENTS | SUBCLASSES)
@on_workers(1)
def test_a_tensor_without_its_memory_fails_that_call_alone(worker, name):
    worker.init()
    cause = (PLAIN | ARGUMENTS | SUBCLASSES)[name][1]
    with pytest.raises(RuntimeError, match=cause):
        rpc.rpc_sync("worker0", count, args=(make(name),))
    if name not in SUBCLASSES:
        with pytest.raises(RuntimeError, match=cause):
            rpc.rpc_sync("worker0", echo, args=(make(name),))
    if name in PLAIN:
        with pytest.raises(RuntimeError, match=f"could not send its reply: .*{cause}"):
            rpc.rpc_sync("worker0", make, args=(name,))
    assert rpc.rpc_sync("worker0", echo, args=(7,)) == 7
    rpc.shutdown()


@on_workers(1)
def test_a_wrappers_view_that_pickle_cannot_take_is_refused_with_the_remedy(worker):
    worker.init()
    for name in ("DTensor's slice", "wrapper's view"):
        with pytest.raises(RuntimeError, match=WRAPPED):
            rpc.rpc_sync("worker0", echo, args=(make(name),))
        with pytest.raises(RuntimeError, match=WRAPPED):
            rpc.rpc_sync("worker0", make, args=(name,))
    assert rpc.rpc_sync("worker0", echo, args=(dtensor(),)).to_local().equal(dense())
    assert rpc.rpc_sync("worker0", len, args=(torch.ones(2)._typed_storage(),)) == 2
    rpc.shutdown()


def refer_to(name):
    return rpc.RRef(make(name))


@on_workers(2)
def test_an_rref_neither_takes_nor_gives_a_tensor_without_its_memory(worker):
    worker.init()
    if worker.rank == 0:
        with pytest.raises(RuntimeError, match=FREED):
            rpc.remote("worker1", echo, args=(make("freed quantized"),))
        with pytest.raises(RuntimeError, match=FREED):
            rpc.remote("worker1", make, args=("freed quantized",)).to_here()
        rref = rpc.rpc_sync("worker1", refer_to, args=("DTensor's slice",))
        with pytest.raises(RuntimeError, match=WRAPPED):
            rref.to_here()
        with pytest.raises(RuntimeError, match=WRAPPED):
            rpc.rpc_sync("worker1", value_of, args=(rref,))
        del rref
    rpc.shutdown()


def leave_a_fake_mode_on():
    view = torch.arange(2**16)[5:8]
    FakeTensorMode(allow_non_fake_inputs=True).__enter__()
    return view


@on_workers(1)
def test_the_modes_of_the_sending_thread_do_not_touch_what_is_sent(worker):
    worker.init()
    view = torch.arange(2**16)[5:8]
    with FakeTensorMode(allow_non_fake_inputs=True):
        future = rpc.rpc_async("worker0", torch.Tensor.tolist, args=(view,))
    assert future.wait() == [5, 6, 7]
    with torch.inference_mode():
        future = rpc.rpc_async("worker0", echo, args=([view, view.clone().to_sparse()],))
    assert [one.to_dense().tolist() for one in future.wait()] == [[5, 6, 7]] * 2
    assert rpc.rpc_sync("worker0", leave_a_fake_mode_on).tolist() == [5, 6, 7]
    rpc.shutdown()

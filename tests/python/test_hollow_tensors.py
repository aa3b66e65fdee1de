"""Objects that claim memory which they do not have, in every call that takes a tensor."""

import asyncio
import ctypes

import numpy
import pytest
import tensorwire
from support import Pair, cross

torch = pytest.importorskip("torch", reason="needs micromamba, or DEV_TORCH_PREFIX")

SHAPE = (2, 8)


@pytest.fixture(scope="module")
def dtensor():
    import torch.testing._internal.distributed.fake_pg  # A group of one that opens no port.
    from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group(
        "fake", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield distribute_tensor(torch.ones(4, 8), init_device_mesh("cpu", (1,)), [Replicate()])
    torch.distributed.destroy_process_group()


def expect_refusals(pair, tensor, words):
    near, far = pair
    context = far._context
    token = far.expose(context.allocate(4096), writable=True)
    far.send(torch.ones(SHAPE))
    for call in [
        lambda: near.send(tensor),
        lambda: near.send([b"first", tensor]),
        lambda: asyncio.run(near.send_async(tensor)),
        lambda: near.recv(into=tensor),
        lambda: asyncio.run(near.recv_async(into=tensor)),
        lambda: near.get(token, tensor),
        lambda: near.put(token, tensor),
        lambda: context.register(tensor),
        lambda: tensorwire.Tensor(tensor),
    ]:
        with pytest.raises(ValueError, match=words) as raised:
            call()
        assert isinstance(raised.value, tensorwire.Error)
    with pytest.raises(tensorwire.Error, match=r'^tensor "w": '):
        near.send({"b": b"fine", "w": tensor})
    assert near.recv().tensors[0].shape == SHAPE


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[2:4], lambda t: t.t(), lambda t: t.chunk(2)[1]]
)
def test_a_dtensor_and_its_views(pair: Pair, dtensor, view):
    expect_refusals(pair, view(dtensor), r"DTensor.*to_local\(\).*full_tensor\(\)")
    assert bytes(cross(pair, view(dtensor).to_local()).tensors[0])[:4] == b"\0\0\x80\x3f"


@pytest.mark.parametrize("left", [0, 4, 127])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_view_of_storage_that_has_shrunk(pair: Pair, left, transposed):
    whole = torch.ones(4, 8)
    view = whole[2:].t() if transposed else whole[2:]
    whole.untyped_storage().resize_(left)
    expect_refusals(pair, view, "storage was freed")


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_tensors_that_never_had_memory(pair: Pair):
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, 8)[2:]
    zeros = torch._efficientzerotensor((4, 8))
    functional = torch._to_functional_tensor(torch.ones(4, 8))
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    for tensor in (
        fake,
        zeros[2:],
        zeros.t(),
        functional,
        nested,
        torch.ones(SHAPE, device="meta"),
    ):
        expect_refusals(pair, tensor, "memory|device")


def test_a_tensor_inside_vmap(pair: Pair):
    torch.vmap(lambda row: (expect_refusals(pair, row[1:], "memory"), row)[1])(torch.ones(2, 3, 8))


def test_a_buffer_at_an_offset_from_null(pair: Pair):
    expect_refusals(pair, ((ctypes.c_float * 8) * 2).from_address(64), "no memory")


def test_a_view_of_freed_storage_that_came_through_another_library(pair: Pair):
    whole = torch.ones(1000, 8)
    view = whole[-2:]
    whole.untyped_storage().resize_(0)
    expect_refusals(pair, numpy.from_dlpack(view), "no memory")


def test_a_view_whose_storage_is_freed_after_it_was_made(pair: Pair):
    tensor = torch.ones(1 << 24)
    view, region = tensorwire.Tensor(tensor), pair[0]._context.register(tensor)
    tensor.untyped_storage().resize_(0)
    for stale in (view, region):
        expect_refusals(pair, stale, "freed or moved")
        for export in (memoryview, torch.from_dlpack, type(stale).__array__):
            with pytest.raises((BufferError, ValueError), match="freed or moved"):
                export(stale)
    with pytest.raises(tensorwire.InvalidArgumentError, match="freed or moved"):
        pair[0].expose(region)

"""What becomes of tensors and payloads on the way."""

import os

import numpy
import pytest
import torch
from tensorwire_torch import metrics
from torch.distributed import rpc
from workers import echo, on_workers

MIB = 2**20


def bounce(value):
    return rpc.rpc_sync("worker0", echo, args=(value,))


def bytes_of(tensor):
    return tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


@on_workers(1)
def test_every_dtype_and_view_arrives_as_it_was(worker):
    worker.init()
    torch.manual_seed(1)
    raw = torch.randint(0, 2, (3, 4, 32), dtype=torch.uint8)
    plain = [torch.bool, torch.int8, torch.uint16, torch.int64, torch.half, torch.bfloat16]
    plain += [torch.float8_e4m3fn, torch.float8_e5m2, torch.double, torch.complex128]
    base = torch.randn(5, 6, dtype=torch.complex64)
    sent = [raw.view(dtype) for dtype in plain]
    sent += [base.t(), base[1:, ::2], base[2, 3], base[:1].expand(4, 6), base.conj()]
    sent += [base.conj().imag, torch.empty(0, 3), torch.from_numpy(numpy.arange(5.0))]
    for before, after in zip(sent, bounce(sent), strict=True):
        assert (after.dtype, after.shape) == (before.dtype, before.shape)
        assert after.stride() == before.stride()
        assert torch.equal(bytes_of(after), bytes_of(before))
    assert bounce(torch.ones(2, requires_grad=True)).requires_grad
    assert bounce(torch._efficientzerotensor(3)).tolist() == [0, 0, 0]
    rpc.shutdown()


@on_workers(1)
def test_views_of_one_storage_still_share_it(worker):
    worker.init()
    whole = torch.zeros(2**16)
    tail, floats, integers = bounce([whole[4:8], whole, whole.view(torch.int32)])
    before = torch._lazy_clone(floats)
    floats[5] = 1
    assert (tail[1].item(), integers[5].item()) == (1, 0x3F800000)
    assert before.add_(2)[5] == 2
    rpc.shutdown()


kept = []


def keep(tensors):
    kept.extend(tensors)


@on_workers(1)
def test_sparse_and_quantized_tensors_keep_their_form(worker):
    worker.init()
    torch.manual_seed(2)
    dense = torch.randn(4, 6).relu()
    sparse = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()]
    sparse += [dense.to_sparse_bsr((2, 3)), dense.to_sparse_bsc((2, 3))]
    sparse += [torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), requires_grad=True)]
    # PyTorch cannot make a reply of a compressed one.
    rpc.rpc_sync("worker0", keep, args=(sparse,))
    for before, after in zip(sparse, kept, strict=True):
        assert after is not before
        assert (after.layout, after.requires_grad) == (before.layout, before.requires_grad)
        assert not after.is_sparse or after.is_coalesced() == before.is_coalesced()
        assert torch.equal(after.to_dense(), before.to_dense())
    scales, zeros = torch.rand(4) + 0.1, torch.arange(4)
    quantized = [
        torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8),
        torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
    ]
    for before, after in zip(quantized, bounce(quantized), strict=True):
        assert (after.dtype, after.qscheme()) == (before.dtype, before.qscheme())
        assert torch.equal(after.dequantize(), before.dequantize())
    rpc.shutdown()


def sent_to(peer):
    prefix = f"tensorwire.{peer}."
    return {
        name.removeprefix(prefix).removesuffix(".bytes_sent"): int(count)
        for name, count in metrics().items()
        if name.startswith(prefix) and name.endswith(".bytes_sent")
    }


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@on_workers(2)
def test_a_storage_travels_once_and_a_small_view_without_it(worker, transport):
    os.environ["TENSORWIRE_TRANSPORTS"] = transport
    worker.init()
    if worker.rank == 0:
        large = torch.arange(4 * MIB, dtype=torch.int32)
        assert rpc.rpc_sync("worker1", echo, args=(large[5:8],)).tolist() == [5, 6, 7]
        assert sum(sent_to("worker1").values()) < 4096
        first, second = rpc.rpc_sync("worker1", echo, args=([large, large.view(2, -1)],))
        assert torch.equal(first, large)
        assert torch.equal(second.flatten(), large)
        assert sent_to("worker1")["stream"] == 16 * MIB
        assert metrics()["tensorwire.worker1.transport"] == transport
        assert first.resize_(8 * MIB)[4 * MIB - 1] == 4 * MIB - 1
    rpc.shutdown()


@on_workers(1)
def test_a_payload_may_outgrow_the_limit_on_metadata(worker):
    worker.init()
    payload = os.urandom(20 * MIB)
    assert bounce(payload) == payload
    rpc.shutdown()


def make_on_meta():
    return torch.empty(3, device="meta")


@on_workers(1)
def test_a_tensor_that_cannot_be_sent_fails_that_call_alone(worker):
    worker.init()
    with pytest.raises(RuntimeError, match="cannot send a tensor on meta"):
        bounce(make_on_meta())
    with pytest.raises(RuntimeError, match=r"worker0 could not send its reply: .* on meta"):
        rpc.rpc_sync("worker0", make_on_meta)
    with pytest.raises(RuntimeError, match="nested"):
        bounce(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        bounce(freed)
    assert bounce(7) == 7
    rpc.shutdown()

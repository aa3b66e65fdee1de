"""PyTorch's tensors, on the CPU."""

import pytest
import tensorwire
from support import Pair, cross

torch = pytest.importorskip("torch", reason="needs micromamba, or DEV_TORCH_PREFIX")

FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.mark.parametrize(
    "name", ["bfloat16", "float16", "int64", "complex64", "uint16", "float4_e2m1fn_x2", *FLOAT8]
)
def test_dtype_shape_and_bits_survive(pair: Pair, name: str) -> None:
    raw = torch.arange(96, dtype=torch.uint8).reshape(2, 48)
    sent = raw.view(getattr(torch, name))
    tensors = cross(pair, [sent, sent[1, 1], sent[:0], sent.T]).tensors
    assert {tensor.dtype for tensor in tensors} == {name}
    whole, scalar, empty, transposed = map(torch.from_dlpack, tensors)
    assert (whole.dtype, scalar.shape, empty.shape) == (sent.dtype, (), sent[:0].shape)
    assert torch.equal(whole.view(torch.uint8), raw)
    (back,) = cross(pair, transposed.T).tensors
    assert bytes(tensorwire.Tensor(back, dtype="uint8")) == bytes(range(96))


def test_a_state_dict_is_received_in_place(pair: Pair) -> None:
    source, target = (torch.nn.Linear(600, 600).bfloat16() for _ in range(2))
    cross(pair, source.state_dict(), into=target.state_dict())
    assert torch.equal(source.weight, target.weight)
    assert torch.equal(source.bias, target.bias)


def test_booleans_survive(pair: Pair) -> None:
    sent = torch.tensor([True, False])
    assert torch.equal(torch.from_dlpack(cross(pair, sent).tensors[0]), sent)


def test_tensors_whose_memory_is_not_their_value_are_refused(pair: Pair) -> None:
    conjugate = torch.tensor([1 + 2j]).conj()
    for tensor, reason in [
        (conjugate, "conjugate"),
        (conjugate.imag, "resolve_neg"),
        (torch.eye(2).to_sparse(), "layout"),
    ]:
        with pytest.raises(tensorwire.InvalidArgumentError, match=reason):
            pair[0].send(tensor)


def test_a_region_outlives_the_replacement_of_its_tensors_storage() -> None:
    tensor = torch.full((64 << 20,), 7, dtype=torch.uint8)
    with tensorwire.Context() as context:
        region = context.register(tensor)
        tensor.data = torch.zeros(1, dtype=torch.uint8)
        assert memoryview(region)[-1] == 7


def test_autograd_sees_that_a_saved_tensor_was_received_into(pair: Pair) -> None:
    saved = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    cross(pair, torch.zeros(3), into=saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with torch.inference_mode():
        cross(pair, saved, into=torch.ones(3))


def test_whole_models_and_optimizers(pair):
    def make():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 4, 3))

    model, other = make(), make().to(memory_format=torch.channels_last)
    cross(pair, dict(model.named_parameters()), dict(other.named_parameters()))
    assert all(map(torch.equal, model.parameters(), other.parameters()))
    assert len(cross(pair, model.state_dict().values(), other.parameters()).tensors) == 4
    cross(pair, {"0.bias": torch.ones(4)}, other.state_dict())
    assert other[0].bias.tolist() == [1.0] * 4
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 3, 5, 5)).sum().backward()
    optimizer.step()
    state = optimizer.state_dict()
    assert repr(cross(pair, state).tree(torch)) == repr(state)

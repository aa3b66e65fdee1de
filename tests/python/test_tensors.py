"""What goes in, and how it comes out."""

import array
import ctypes
import hashlib
from typing import Any

import numpy as np
import pytest
import tensorwire
from support import LARGE, Pair, connected, cross

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
CUBE = np.arange(60).reshape(3, 4, 5)


class OnlyDLPack:
    def __init__(self, source: np.ndarray) -> None:
        self.__dlpack__ = source.__dlpack__
        self.__dlpack_device__ = source.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, source: np.ndarray) -> None:
        super().__init__(source)
        self.__dlpack__ = lambda stream: source.__dlpack__()


class Copying(OnlyDLPack):
    def __init__(self, source: np.ndarray) -> None:
        super().__init__(source)
        self.source = source
        self.__dlpack__ = self.export

    def export(self, *, copy: bool | None = None, **options: Any) -> Any:
        if copy is False:
            raise BufferError("only a copy can be had")
        return self.source.__dlpack__(copy=True, **options)


class Either(ctypes.Union):
    _fields_ = (("whole", ctypes.c_int64), ("real", ctypes.c_double))


def assert_same(tensor: tensorwire.Tensor, expected: np.ndarray) -> None:
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (tensor.dtype, tensor.shape) == (expected.dtype.name, expected.shape)
    assert tensor.nbytes == expected.nbytes
    for view in (np.from_dlpack(tensor), np.asarray(tensor)):
        np.testing.assert_array_equal(view, expected, strict=True)


@pytest.mark.parametrize("dtype", [*DTYPES.split(), "complex64", "complex128"])
def test_dtype_and_shape_survive(pair: Pair, dtype: str) -> None:
    sent = [CUBE.astype(dtype), np.array(1, dtype), np.empty((2, 0, 3), dtype)]
    for given in (sent, [OnlyDLPack(each) for each in sent], [OldDLPack(each) for each in sent]):
        for tensor, expected in zip(cross(pair, given).tensors, sent, strict=True):
            assert_same(tensor, expected)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c16", ">i2", ">f8", ">c8"])
def test_any_layout_arrives_with_the_right_values(pair: Pair, dtype: str) -> None:
    cube = (CUBE * (1 + 2j) if "c" in dtype else CUBE).astype(dtype)
    views = [cube, cube.T, cube[::2, 1:, ::-2], cube[:, 1], np.broadcast_to(cube[0, 0], (2, 5))]
    for view in views:
        assert_same(cross(pair, view).tensors[0], view)
        if view.dtype.isnative:
            assert_same(cross(pair, OnlyDLPack(view)).tensors[0], view)


def test_a_field_of_packed_records_arrives(pair: Pair) -> None:
    records = np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "u1"), ("b", "f8")])
    assert_same(cross(pair, records["b"]).tensors[0], records["b"])


def test_plain_buffers_are_tensors(pair: Pair) -> None:
    sent = [b"abc", bytearray(), array.array("h", [1, 2]), (ctypes.c_float * 2)(), np.float32(1)]
    layouts = [(tensor.dtype, tensor.shape) for tensor in cross(pair, sent).tensors]
    assert layouts == [
        ("uint8", (3,)),
        ("uint8", (0,)),
        ("int16", (2,)),
        ("float32", (2,)),
        ("float32", ()),
    ]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (np.array([None]), "Python objects"),
        (np.array(["text"]), "not numbers"),
        (np.zeros(1, [("a", "i4")]), "not numbers"),
        (np.zeros(1, np.longdouble), "not numbers"),
        (np.zeros(1, "datetime64[s]"), "cannot lend"),
        (np.datetime64(1, "s"), "not numbers"),
        ((Either * 2)(), "not numbers"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask"),
    ],
)
def test_what_cannot_cross_is_refused_with_the_reason(pair: Pair, value: Any, reason: str) -> None:
    with pytest.raises(tensorwire.InvalidArgumentError, match=reason):
        pair[0].send([CUBE, value])
    assert bytes(cross(pair, b"next").tensors[0]) == b"next"


@pytest.mark.parametrize("value", ["text", 1.5, [[object()]], {1.5: CUBE}])
def test_other_objects_are_type_errors(pair: Pair, value: Any) -> None:
    with pytest.raises(TypeError):
        pair[0].send(value)


def test_raw_bytes_take_a_dtype_and_a_shape(pair: Pair) -> None:
    raw = bytes(range(12))
    (tensor,) = cross(pair, tensorwire.Tensor(raw, dtype="bfloat16", shape=(2, 3))).tensors
    assert (tensor.dtype, tensor.shape, tensor.device) == ("bfloat16", (2, 3), "cpu")
    assert bytes(tensorwire.Tensor(tensor, dtype="uint8")) == raw
    assert hashlib.sha256(tensor).digest() == hashlib.sha256(raw).digest()
    with pytest.raises(BufferError, match="DLPack"):
        memoryview(tensor)


@pytest.mark.parametrize(
    "layout",
    [
        {"shape": (5,)},
        {"shape": (-2, -3)},
        {"shape": (2**62, 8)},
        {"dtype": "int32"},
        {"dtype": "x"},
    ],
)
def test_a_layout_must_fill_its_buffer(layout: dict[str, Any]) -> None:
    with pytest.raises(tensorwire.InvalidArgumentError):
        tensorwire.Tensor(bytes(6), **layout)


def test_a_view_of_read_only_memory_stays_read_only() -> None:
    tensor = tensorwire.Tensor(b"abcd")
    assert memoryview(tensor).readonly
    assert not np.from_dlpack(tensor).flags.writeable
    assert np.from_dlpack(tensor, copy=True).flags.writeable


def test_dlpack_tells_of_copies_and_of_read_only_memory() -> None:
    tensor = tensorwire.Tensor(b"abcd")
    unwrap = ctypes.pythonapi.PyCapsule_GetPointer
    unwrap.restype = ctypes.POINTER(ctypes.c_uint64)
    for copy, flags in ((False, 1), (True, 2)):
        capsule = tensor.__dlpack__(max_version=(1, 0), copy=copy)
        assert unwrap(ctypes.py_object(capsule), b"dltensor_versioned")[3] == flags
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__(max_version=(0, 8))


def test_numpy_is_told_why_it_cannot_have_a_tensor() -> None:
    with pytest.raises(TypeError, match="bfloat16"):
        np.asarray(tensorwire.Tensor(bytes(4), dtype="bfloat16"))
    assert np.shares_memory(tensorwire.Tensor(CUBE).__array__(), CUBE)
    assert not np.shares_memory(tensorwire.Tensor(CUBE).__array__(copy=True), CUBE)


def test_metadata_must_be_bytes(pair: Pair) -> None:
    for metadata in (np.array([None]), np.zeros(2)):
        with pytest.raises(tensorwire.InvalidArgumentError, match="metadata"):
            pair[0].send(metadata=metadata)


def test_bytes_are_not_received_as_another_dtype(pair: Pair) -> None:
    pair[0].send(np.zeros(4, np.uint8))
    with pytest.raises(tensorwire.InvalidArgumentError, match="float32"):
        pair[1].recv(np.zeros(1, np.float32))


def test_a_producer_may_lend_a_copy_for_sending(pair: Pair) -> None:
    assert_same(cross(pair, Copying(CUBE)).tensors[0], CUBE)


def test_views_share_memory_that_outlives_the_message_and_the_context() -> None:
    with connected() as pair:
        (tensor,) = cross(pair, np.full(LARGE, 7, np.uint8)).tensors
        first, second = np.from_dlpack(tensor), np.asarray(tensor)
        del tensor
        cross(pair, np.zeros(LARGE, np.uint8))
    first[0] = 8
    assert second[0] == 8
    assert (second[1:] == 7).all()


def test_names_survive_and_are_forwarded(pair: Pair) -> None:
    message = cross(pair, {"wéight": CUBE, "\udcff": b"x"})
    assert list(cross(pair, message.tensors).as_dict()) == ["wéight", "\udcff"]
    with pytest.raises(tensorwire.InvalidArgumentError, match="no names"):
        cross(pair, [CUBE, CUBE]).as_dict()


def test_into_fills_buffers_by_position_or_by_name(pair: Pair) -> None:
    cube, flat, raw = np.zeros_like(CUBE), np.zeros(60, int), bytearray(CUBE.nbytes)
    message = cross(
        pair, [CUBE] * 3, into=[OnlyDLPack(cube), flat, tensorwire.Tensor(raw, dtype="int64")]
    )
    assert cube.tobytes() == flat.tobytes() == raw == CUBE.tobytes()
    assert np.shares_memory(np.from_dlpack(message.tensors[1]), flat)
    into = {"b": bytearray(1), "a": bytearray(1)}
    cross(pair, {"a": b"1", "b": b"2"}, into=into)
    assert into == {"a": b"1", "b": b"2"}


@pytest.mark.parametrize(
    "into",
    [
        [],
        np.zeros(59, int),
        np.zeros((3, 4, 5), float),
        np.zeros((5, 4, 3), int),
        OnlyDLPack(np.zeros((5, 4, 3), int).T),
        np.zeros((3, 4, 5), ">i8"),
        bytes(CUBE.nbytes),
        bytearray(CUBE.nbytes),
        Copying(np.zeros_like(CUBE)),
        OnlyDLPack(np.frombuffer(bytes(CUBE.nbytes), int)),
        {"other": np.zeros_like(CUBE)},
    ],
    ids=lambda into: type(into).__name__,
)
def test_an_unsuitable_into_leaves_the_message(pair: Pair, into: Any) -> None:
    pair[0].send({"cube": CUBE})
    with pytest.raises(tensorwire.InvalidArgumentError):
        pair[1].recv(into)
    assert_same(pair[1].recv().tensors[0], CUBE)

"""Makes every Python call of this release, with every keyword. It must keep passing as it is.

It needs NumPy, a GPU, which the stand-in driver gives, and no TENSORWIRE_ variable.
"""

import asyncio
import logging
import pickle
import queue
from logging.handlers import QueueHandler

import numpy
import pytest
import tensorwire

PATIENCE = 60
VALUES = numpy.arange(6, dtype=numpy.float32).reshape(2, 3)


def join(context):
    with context.listen("127.0.0.1:0") as listener:
        return context.connect(listener.address), listener.accept()


def check_errors(_):
    bases = {
        (tensorwire.AddressInUseError, "address_in_use"): OSError,
        (tensorwire.CancelledError, "cancelled"): Exception,
        (tensorwire.ClosedError, "closed"): ConnectionError,
        (tensorwire.DeviceError, "device_error"): Exception,
        (tensorwire.DiscardedError, "discarded"): Exception,
        (tensorwire.IncompatibleVersionError, "incompatible_version"): ConnectionError,
        (tensorwire.InvalidArgumentError, "invalid_argument"): ValueError,
        (tensorwire.InvalidDeviceError, "invalid_device"): ValueError,
        (tensorwire.PeerLostError, "peer_lost"): ConnectionError,
        (tensorwire.ProtocolError, "protocol_error"): ConnectionError,
        (tensorwire.ResourceExhaustedError, "resource_exhausted"): Exception,
        (tensorwire.RevokedError, "revoked"): Exception,
        (tensorwire.TimedOutError, "timed_out"): TimeoutError,
        (tensorwire.UnauthenticatedError, "unauthenticated"): ConnectionError,
        (tensorwire.UnreachableError, "unreachable"): ConnectionError,
    }
    for (kind, code), base in bases.items():
        error = pickle.loads(pickle.dumps(kind("why")))
        assert isinstance(error, tensorwire.Error)
        assert isinstance(error, base)
        assert (type(error), error.code, str(error)) == (kind, code, "why")
    assert tensorwire.__version__.count(".") == 2


def check_options(plain):
    records = queue.SimpleQueue()
    logger = logging.getLogger("tensorwire")
    logger.addHandler(QueueHandler(records))
    logger.setLevel(logging.INFO)
    context = tensorwire.Context(
        name="both",
        transports="tcp",
        channels="inline,stream",
        secret="a word",
        peer_timeout=40.5,
        max_message_bytes=8,
    )
    listener = context.listen(address="127.0.0.1:0")
    assert isinstance(listener, tensorwire.Listener)
    assert listener.addresses == [listener.address]
    near = context.connect(address=listener.address, timeout=PATIENCE)
    far = listener.accept(timeout=PATIENCE)
    assert isinstance(near, tensorwire.Pipe)
    assert (far.peer_name, near.peer_address) == ("both", listener.address)
    assert records.get(timeout=PATIENCE).levelno == logging.INFO

    for paths in context.paths(), near.paths():
        assert tensorwire.Path(name="tcp", kind="transport", active=True, reason="") in paths
        (cma,) = (path for path in paths if path.name == "cma")
        assert (cma.kind, cma.active) == ("channel", False)
        assert cma.reason
    near.send(bytes(9))
    with pytest.raises(tensorwire.ResourceExhaustedError):
        far.recv()
    with pytest.raises(tensorwire.UnauthenticatedError):
        plain.connect(listener.address)
    with tensorwire.Context(secret=b"a word") as other:
        assert other.connect(listener.address).peer_name == "both"
    with pytest.raises(tensorwire.AddressInUseError):
        plain.listen(listener.address)
    with pytest.raises(tensorwire.InvalidArgumentError):
        tensorwire.Context(transports="pigeon")

    listener.close()
    with pytest.raises(tensorwire.ClosedError):
        listener.accept()
    context.close()


def check_tensors(_):
    tensor = tensorwire.Tensor(buffer=bytearray(VALUES), dtype="float32", shape=(2, 3))
    assert (tensor.name, tensor.dtype, tensor.shape) == ("", "float32", (2, 3))
    assert (tensor.nbytes, tensor.device, tensor.__dlpack_device__()) == (24, "cpu", (1, 0))
    capsule = tensor.__dlpack__(stream=None, max_version=(1, 0), dl_device=(1, 0), copy=False)
    assert "dltensor_versioned" in repr(capsule)
    assert tensor.__array__(dtype=numpy.float64, copy=True).tolist() == VALUES.tolist()
    for view in numpy.from_dlpack(tensor), numpy.asarray(tensor), memoryview(tensor):
        assert view.tolist() == VALUES.tolist()
    assert tensorwire.Tensor(VALUES, dtype="bfloat16").shape == (12,)


def check_messages(context):
    near, far = join(context)
    near.send(tensors={"bias": VALUES}, metadata=b"step 7", timeout=PATIENCE)
    descriptor = far.peek(timeout=PATIENCE)
    (info,) = descriptor.tensors
    assert isinstance(descriptor, tensorwire.Descriptor)
    assert isinstance(info, tensorwire.TensorInfo)
    assert (info.name, info.dtype, info.shape) == ("bias", "float32", (2, 3))
    assert (info.nbytes, info.device, descriptor.metadata) == (24, "cpu", b"step 7")
    message = far.recv(timeout=PATIENCE)
    assert isinstance(message, tensorwire.Message)
    assert (message.metadata, message.tensors[0].name) == (b"step 7", "bias")
    assert bytes(message.as_dict()["bias"]) == bytes(VALUES)

    for wrap in (lambda one: one), (lambda one: [one]), (lambda one: {"bias": one}):
        into = numpy.zeros_like(VALUES)
        near.send(wrap(VALUES), b"by position")
        assert far.recv(into=wrap(into)).metadata == b"by position"
        assert bytes(into) == bytes(VALUES)

    sent, received = near.stats(), far.stats()
    assert (sent.messages_sent, received.messages_received) == (4, 4)
    assert (sent.queued_messages, sent.queued_bytes, sent.fallbacks, sent.errors) == (0, 0, 0, 0)
    assert sent.bytes_sent["inline"] == received.bytes_received["inline"] == 96
    assert isinstance(sent, tensorwire.Stats)

    near.send()
    near.send(VALUES.T)
    far.discard(timeout=PATIENCE)
    assert numpy.from_dlpack(far.recv(None).tensors[0]).tolist() == VALUES.T.tolist()
    with pytest.raises(tensorwire.TimedOutError):
        far.recv(timeout=0.001)


def check_regions(context):
    near, far = join(context)
    region = context.allocate(nbytes=16, device="cuda:0")
    assert isinstance(region, tensorwire.Region)
    assert isinstance(region, tensorwire.Tensor)
    assert (region.nbytes, region.device) == (16, "cuda:0")
    assert bytes(context.allocate(4)) == bytes(4)
    with pytest.raises(tensorwire.InvalidDeviceError):
        context.allocate(16, device="cuda:99")

    owned, got = bytearray(b"..abcd.."), bytearray(2)
    token = far.expose(region=context.register(tensor=owned), offset=2, length=4, writable=True)
    far.send(metadata=token)
    assert near.recv().metadata == token
    near.get(token=token, into=got, offset=1, timeout=PATIENCE)
    near.put(token=token, tensors=[b"X", b"Y"], offset=[3, 0], timeout=PATIENCE)
    assert (got, owned) == (b"bc", b"..YbcX..")
    near.put(token, b"Z")
    near.get(token, got)
    assert got == b"Zb"
    far.revoke(token=token, timeout=PATIENCE)
    with pytest.raises(tensorwire.RevokedError):
        near.get(token, got)


def check_endings(context):
    near, far = join(context)
    with near:
        near.send(metadata=b"last")
    assert far.recv().metadata == b"last"
    with pytest.raises(tensorwire.ClosedError):
        far.recv()
    far.close(timeout=PATIENCE)

    near, far = join(context)
    near.abort()
    with pytest.raises(tensorwire.PeerLostError):
        far.recv()


async def use_coroutines(context):
    listener = context.listen("127.0.0.1:0")
    near, far = await asyncio.gather(
        context.connect_async(address=listener.address, timeout=PATIENCE),
        listener.accept_async(timeout=PATIENCE),
    )
    owned, got = bytearray(b"abcd"), bytearray(2)
    async with far:
        token = far.expose(context.register(owned), writable=True)
        await far.send_async()
        await far.send_async(tensors=b"yz", metadata=token, timeout=PATIENCE)
        await near.discard_async(timeout=PATIENCE)
        assert (await near.peek_async(timeout=PATIENCE)).metadata == token
        assert (await near.recv_async(into=got, timeout=PATIENCE)).metadata == token
        await near.put_async(token=token, tensors=got, offset=2, timeout=PATIENCE)
        await near.get_async(token=token, into=got, offset=1, timeout=PATIENCE)
        assert (got, owned) == (b"by", b"abyz")
        await far.revoke_async(token=token, timeout=PATIENCE)
        with pytest.raises(tensorwire.RevokedError):
            await near.put_async(token, got)
    with pytest.raises(tensorwire.ClosedError):
        await near.recv_async()
    await near.close_async(timeout=PATIENCE)


def check_coroutines(context):
    asyncio.run(use_coroutines(context))


for check in (
    check_errors,
    check_options,
    check_tensors,
    check_messages,
    check_regions,
    check_endings,
    check_coroutines,
):
    with tensorwire.Context() as shared:
        check(shared)

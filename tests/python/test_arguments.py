"""Arguments in the forms that people give them."""

import asyncio
from datetime import timedelta
from pathlib import Path

import numpy
import pytest
import tensorwire
from support import PATIENCE, Pair, wait_until


@pytest.fixture
def context():
    with tensorwire.Context() as made:
        yield made


def reach(context, listener, address):
    context.connect(address, timeout=timedelta(seconds=PATIENCE)).send(metadata=b"here")
    assert listener.accept(timeout=PATIENCE).recv(timeout=PATIENCE).metadata == b"here"


def test_an_address_may_be_a_pair_or_a_list(context):
    listener = context.listen(("127.0.0.1", 0))
    port = int(listener.address.rpartition(":")[2])
    for address in [
        ("127.0.0.1", port),
        ["localhost", str(port)],
        ("127.0.0.1", numpy.int64(port)),
        listener.addresses,
        [listener.address, listener.address],
        [("127.0.0.1", port), ("127.0.0.1", port)],
        listener.address.encode(),
        f" tcp://{listener.address}\n",
    ]:
        reach(context, listener, address)
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"\[::1\]:65536.*port"):
        context.connect(("::1", 65536, 0, 0))


@pytest.mark.parametrize("name", ["socket", "caf\udce9"])
def test_an_address_may_be_a_path(context, tmp_path, name):
    listener = context.listen(tmp_path / name)
    assert listener.address == f"unix:{tmp_path / name}"
    reach(context, listener, tmp_path / name)
    reach(context, listener, listener.address)


@pytest.mark.parametrize("names", [["tcp"], ("shm", "tcp"), {"tcp"}, "TCP, shm\n"])
def test_paths_may_be_listed(names):
    with tensorwire.Context(transports=names, channels=["inline", "stream"]) as context:
        active = {path.name for path in context.paths() if path.active}
    assert active == {"tcp", "inline", "stream"} | ({"shm"} if "shm" in names else set())


def test_sizes_devices_and_times_have_other_spellings(pair: Pair, context):
    assert context.allocate(1e3, device=" CPU ").nbytes == 1000
    tensorwire.Context(peer_timeout=timedelta(minutes=1), max_message_bytes=1e9).close()
    with pytest.raises(tensorwire.TimedOutError):
        pair[0].recv(timeout=timedelta(milliseconds=1))
    with pytest.raises(tensorwire.TimedOutError):
        asyncio.run(pair[0].recv_async(timeout=timedelta(milliseconds=1)))
    with pytest.raises(tensorwire.InvalidArgumentError, match=r"nbytes is 1\.5"):
        context.allocate(1.5)


def test_any_other_form_is_refused_by_the_arguments_name(pair: Pair, context):
    pipe = pair[0]
    for argument, call in [
        ("address", lambda: context.listen(7400)),
        ("address", lambda: context.connect(None)),
        ("name", lambda: tensorwire.Context(name=3)),
        ("secret", lambda: tensorwire.Context(secret=Path("key"))),
        ("transports", lambda: tensorwire.Context(transports=[1])),
        ("peer_timeout", lambda: tensorwire.Context(peer_timeout="30")),
        ("max_message_bytes", lambda: tensorwire.Context(max_message_bytes="1 GiB")),
        ("nbytes", lambda: context.allocate("4096")),
        ("timeout", lambda: pipe.recv(timeout="5")),
        ("timeout", lambda: pipe.close(timeout="5")),
        ("metadata", lambda: pipe.send(metadata="step 7")),
        ("token", lambda: pipe.get("token", bytearray(1))),
        ("region", lambda: pipe.expose(numpy.ones(3))),
        ("offset", lambda: pipe.expose(context.allocate(8), offset="4")),
    ]:
        with pytest.raises(TypeError, match=f"^`{argument}` must be"):
            call()
    assert not pipe.closed


def test_a_misspelt_variable_is_logged(monkeypatch, caplog):
    monkeypatch.setenv("TENSORWIRE_TRANSPORT", "tcp")
    with tensorwire.Context():
        wait_until(lambda: "did you mean TENSORWIRE_TRANSPORTS?" in caplog.text)

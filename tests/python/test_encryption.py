import contextlib
import random
import socket
import time

import numpy as np
import pytest
import tensorwire
from proxy import Proxy
from support import LARGE, PATIENCE, connected, cross
from test_groups import on_ranks

WORD = b"CONFIDENTIAL-WORD"
TEXT = WORD * (LARGE // len(WORD))
# How the hello of an end that asks says so.
DEMAND = b"\x07\x80\x01\x00\x03"


@contextlib.contextmanager
def through_proxy(tamper=None, asks=(True, True), **options):
    """Gives the proxy, a function that dials through it, and the listener."""
    near, far = (
        tensorwire.Context(
            name=WORD.decode() if ask else "plain", secret="s", encrypt=ask, **options
        )
        for ask in asks
    )
    with (
        near,
        far,
        far.listen("127.0.0.1:0") as listener,
        Proxy(listener.address, *([tamper] if tamper else [])) as proxy,
    ):
        yield proxy, lambda: near.connect(proxy.address), listener


@pytest.mark.parametrize("asks", [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize(
    ("channels", "workers"), [("inline,stream", 0), ("inline,lanes", 0), ("inline,lanes", 2)]
)
def test_nothing_readable_passes_if_either_end_asks(asks, channels, workers):
    options = {"transports": "tcp", "channels": channels, "workers": workers, "peer_timeout": 2}
    with through_proxy(asks=asks, **options) as (proxy, dial, listener):
        near, far = pair = dial(), listener.accept(timeout=PATIENCE)
        assert (WORD.decode() in (near.peer_name, far.peer_name)) == any(asks)
        assert ("TLS 1.3" in near.paths()[0].reason) == any(asks)
        near.send({WORD.decode(): WORD}, WORD)
        assert far.recv().metadata == WORD
        assert bytes(cross(pair[::-1], TEXT).tensors[0]) == TEXT
        memory, copy = bytearray(len(TEXT)), bytearray(len(TEXT))
        token = far.expose(far._context.register(memory), writable=True)
        near.put(token, TEXT)
        near.get(token, copy)
        assert copy == TEXT
        near.close()
    assert len(proxy.recorded) == (10 if "lanes" in channels else 2)
    assert any(WORD in seen for seen in proxy.recorded.values()) != any(asks)


def flipping(connection, place):
    def tamper(number, inward, before, data):
        changed = bytearray(data)
        if (number, inward) == connection and 0 <= place - before < len(data):
            changed[place - before] ^= 1
        return changed

    return tamper


def delivered_through(tamper, **options):
    """What arrives of three messages, and whether the sender's close succeeds."""
    arrived, closed = [], False
    with (
        through_proxy(tamper, peer_timeout=0.3, log_level="off", **options) as (_, dial, listener),
        contextlib.suppress(tensorwire.Error),
    ):
        near = dial()
        for _ in range(3):
            near.send(WORD * 100)
        far = listener.accept(timeout=1)
        with contextlib.suppress(tensorwire.Error):
            for _ in range(3):
                arrived.append(bytes(far.recv(timeout=1).tensors[0]))
        near.close(timeout=1)
        closed = True
    return arrived, closed


def test_no_altered_byte_is_delivered():
    assert delivered_through(None) == ([WORD * 100] * 3, True)
    for place in random.Random(1).sample(range(1500, 5000), 8):
        arrived, closed = delivered_through(flipping((0, True), place))
        assert (set(arrived) <= {WORD * 100}, len(arrived) < 3, closed) == (True, True, False)


def test_a_lane_that_is_altered_is_opened_again():
    options = {"transports": "tcp", "channels": "lanes", "lanes": 1, "workers": 1}
    with through_proxy(flipping((1, True), 1 << 20), **options) as (proxy, dial, listener):
        assert bytes(cross((dial(), listener.accept()), TEXT).tensors[0]) == TEXT
        assert (2, True) in proxy.recorded


@pytest.mark.parametrize("attack", ["repeats", "drops", "truncates"])
def test_a_record_that_is_repeated_dropped_or_cut_off_fails_both_ends(attack):
    struck = []

    def tamper(_number, inward, _before, data):
        if not inward or len(data) < 1700 or struck:
            return data
        struck.append(data)
        return {"repeats": data * 2, "drops": b"", "truncates": None}[attack]

    arrived, closed = delivered_through(tamper)
    assert (len(struck), closed) == (1, False)
    assert len(arrived) <= (len(struck[0]) // 1700 if attack == "repeats" else 0)


def test_a_recorded_connection_cannot_be_replayed():
    with through_proxy(log_level="off") as (proxy, dial, listener):
        dial().send(WORD)
        listener.accept().recv()
        with socket.create_connection(("127.0.0.1", int(listener.address.split(":")[1]))) as replay:
            replay.sendall(proxy.recorded[0, True])
            with pytest.raises(tensorwire.TimedOutError):
                listener.accept(timeout=0.3)


@pytest.mark.parametrize("asks", [(True, False), (False, True)])
@pytest.mark.parametrize(
    ("stripped", "text"),
    [(b"\x07\x00\x01\x00\x02", "secret is wrong"), (b"\x63\x00\x01\x00\x00", "secret is wrong")],
)
def test_the_demand_cannot_be_stripped(asks, stripped, text):
    with (
        through_proxy(lambda *given: given[-1].replace(DEMAND, stripped), asks) as (_, dial, _),
        pytest.raises(tensorwire.UnauthenticatedError, match=text),
    ):
        dial()


def test_whoever_relays_the_handshake_cannot_go_on_in_the_clear():
    beat = bytes([13]) + bytes(15)

    def tamper(_number, inward, _before, data):
        return data + beat if not inward and data[0] == 14 else data

    with (
        through_proxy(tamper) as (_, dial, _),
        pytest.raises(ConnectionError, match="in the clear"),
    ):
        dial()


@pytest.mark.parametrize(
    ("says", "text"),
    [(b"\x63\x00\x01\x00\x00", "release lacks"), (b"\x07\x00\x01\x00\x01", "no OpenSSL")],
)
def test_a_peer_that_cannot_encrypt_is_named_as_such(says, text):
    def tamper(*given):
        return given[-1].replace(b"\x07\x00\x01\x00\x02", says)

    with (
        through_proxy(tamper, (True, False), log_level="off") as (_, dial, _),
        pytest.raises(tensorwire.IncompatibleVersionError, match=text),
    ):
        dial()


def test_it_needs_a_secret_at_both_ends(monkeypatch):
    with pytest.raises(ValueError, match="no secret"):
        tensorwire.Context(encrypt=True)
    with tensorwire.Context(secret="s", encrypt=True) as strict, tensorwire.Context() as plain:
        listener = strict.listen("127.0.0.1:0")
        with pytest.raises(
            tensorwire.UnauthenticatedError, match=r"requires encryption.*no secret"
        ):
            plain.connect(listener.address)
    monkeypatch.setenv("TENSORWIRE_ENCRYPT", "maybe")
    with pytest.raises(ValueError, match=r"TENSORWIRE_ENCRYPT.*1 or 0"):
        tensorwire.Context()


def test_shared_memory_stays_rdma_goes_and_heartbeats_and_groups_work(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWIRE_SECRET", "s")
    monkeypatch.setenv("TENSORWIRE_ENCRYPT", " True")
    with tensorwire.Context() as context:
        listener = context.listen(tmp_path / "socket")
        paths = {path.name: path for path in context.connect(listener.address).paths()}
        assert paths["shm"].active
        assert "would not be encrypted" in paths["verbs"].reason
    monkeypatch.setenv("TENSORWIRE_TRANSPORTS", "tcp")
    with connected(peer_timeout=0.4) as pair:
        time.sleep(1)
        assert bytes(cross(pair, WORD).tensors[0]) == WORD

    def body(group):
        values = np.ones(1 << 18)
        group.all_reduce(values)
        return values.sum(), group.paths(1 - group.rank)[0].reason

    assert on_ranks(2, body) == [(1 << 19, "encrypted by TLS 1.3")] * 2

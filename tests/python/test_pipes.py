"""Contexts, listeners and pipes, with blocking calls."""

import asyncio
import logging
import pickle
import socket
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorwire
from support import LARGE, PATIENCE, Pair, connected, cross, join, script, wait_until

ECHO = """
    with tensorwire.Context() as context, context.connect(sys.argv[1], timeout=PATIENCE) as pipe:
        message = pipe.recv(timeout=PATIENCE)
        pipe.send(message.tensors, message.metadata, timeout=PATIENCE)
"""


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_message_crosses_to_another_process_and_back(transport: str) -> None:
    sent = {"large": np.random.default_rng(1).random(LARGE // 8), "small": np.arange(3)}
    with (
        tensorwire.Context(transports=transport) as context,
        context.listen("127.0.0.1:0") as listener,
        subprocess.Popen(script(ECHO, listener.address)) as peer,
        listener.accept(timeout=PATIENCE) as pipe,
    ):
        pipe.send(sent, metadata=b"step 7", timeout=PATIENCE)
        active = [path.name for path in pipe.paths() if path.active and path.kind == "transport"]
        message = pipe.recv(timeout=PATIENCE)
        with pytest.raises(tensorwire.ClosedError):
            pipe.recv(timeout=PATIENCE)
    assert (peer.returncode, active, message.metadata) == (0, [transport], b"step 7")
    for name, tensor in message.as_dict().items():
        np.testing.assert_array_equal(np.from_dlpack(tensor), sent[name])
    assert sum(pipe.stats().bytes_received.values()) == LARGE + 24


def test_peek_leaves_the_message_and_discard_drops_it(pair: Pair) -> None:
    pair[0].send({"a": np.zeros((2, 3), np.int16)}, b"first")
    pair[0].send(metadata=bytearray(b"second"))
    (info,) = pair[1].peek().tensors
    assert (info.name, info.dtype, info.shape, info.nbytes) == ("a", "int16", (2, 3), 12)
    assert pair[1].peek().metadata == b"first"
    pair[1].discard()
    message = pair[1].recv()
    assert (message.metadata, message.tensors, pair[1].peer_name) == (b"second", [], "near")


def test_a_message_over_the_limit_waits_for_the_callers_memory() -> None:
    with connected(max_message_bytes=5) as (near, far):
        near.send([b"abc", b"def"])
        with pytest.raises(tensorwire.ResourceExhaustedError, match="max_message_bytes"):
            far.recv()
        assert bytes(far.recv([bytearray(3), bytearray(3)]).tensors[1]) == b"def"


@pytest.mark.parametrize("timeout", [0, 0.25])
def test_a_timeout_is_one_error_and_leaves_the_pipe_usable(pair: Pair, timeout: float) -> None:
    with pytest.raises(TimeoutError):
        pair[1].recv(timeout=timeout)
    assert pair[1].stats().errors == 1
    pair[0].send(b"late")
    pair[1].peek()
    assert bytes(pair[1].recv(timeout=0).tensors[0]) == b"late"


def test_a_send_that_times_out_is_withdrawn(pair: Pair) -> None:
    with pytest.raises(TimeoutError, match="withdrawn"):
        pair[0].send(bytes(LARGE), timeout=0.05)
    assert pair[0].error is None
    assert bytes(cross(pair, b"next").tensors[0]) == b"next"


@pytest.mark.parametrize("into", [None, bytearray(LARGE)], ids=["fresh", "into"])
def test_a_withdrawal_is_an_error_only_for_a_message_that_was_described(pair: Pair, into) -> None:
    async def withdraw_after(look) -> None:
        sending = asyncio.ensure_future(pair[0].send_async(bytes(LARGE)))
        await asyncio.sleep(0)
        look()
        sending.cancel()
        await asyncio.wait([sending])

    def hold_the_descriptor() -> None:
        with pytest.raises(tensorwire.InvalidArgumentError):
            pair[1].recv([], timeout=PATIENCE)

    asyncio.run(withdraw_after(pair[1].peek))
    with pytest.raises(tensorwire.CancelledError, match="withdrawn"):
        pair[1].recv(into)
    asyncio.run(withdraw_after(pair[1].peek))
    pair[1].discard()
    asyncio.run(withdraw_after(hold_the_descriptor))
    assert bytes(cross(pair, b"n" * LARGE, into).tensors[0]) == b"n" * LARGE
    asyncio.run(withdraw_after(hold_the_descriptor))
    with pytest.raises(tensorwire.TimedOutError):
        asyncio.run(pair[1].recv_async(into, timeout=0.01))
    assert pair[1].error is None


def test_pending_lists_each_call_until_it_ends(pair: Pair) -> None:
    assert pair[0].pending() == []
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(pair[0].send, bytes(LARGE), timeout=PATIENCE)
        wait_until(lambda: any(call.age > 0.02 for call in pair[0].pending()))
        (call,) = pair[0].pending()
        pair[1].recv()
        sent.result()
    assert call == tensorwire.PendingCall("write", "awaiting_peer", call.age, 0, LARGE)
    assert call.age < PATIENCE
    assert pair[0].pending() == []


def test_threads_share_a_pipe(pair: Pair) -> None:
    def receive(_: int) -> int:
        message = pair[1].recv(timeout=PATIENCE)
        assert bytes(message.tensors[0]) == message.metadata * len(message.metadata)
        return len(message.metadata)

    with ThreadPoolExecutor(4) as pool:
        sizes = pool.map(receive, range(200))
        for size in range(200):
            pair[0].send(bytes([size]) * size**2, bytes([size]) * size, timeout=PATIENCE)
        assert sorted(sizes) == list(range(200))


def test_errors_fit_the_built_in_ones(pair: Pair, tmp_path: Path) -> None:
    pair[0].abort()
    with pytest.raises(ConnectionError) as caught:
        pair[1].recv(timeout=PATIENCE)
    assert pickle.loads(pickle.dumps(caught.value)).code == "peer_lost"
    with pytest.raises(ValueError, match="tcp"):
        tensorwire.Context(transports="pigeon")
    with tensorwire.Context() as context, context.listen("127.0.0.1:0") as listener:
        with pytest.raises(tensorwire.UnreachableError):
            context.connect(f"unix:{tmp_path}/nobody")
        with pytest.raises(tensorwire.TimedOutError):
            context.connect(f"unix:{tmp_path}/nobody", timeout=0.15)
        with pytest.raises(tensorwire.AddressInUseError):
            context.listen(listener.address)
        with pytest.raises(tensorwire.TimedOutError):
            listener.accept(timeout=0.15)


def test_a_block_that_raises_aborts_its_pipe(pair: Pair) -> None:
    with pytest.raises(KeyError), pair[0]:
        raise KeyError
    with pytest.raises(tensorwire.PeerLostError):
        pair[1].recv(timeout=PATIENCE)


def test_a_block_that_aborts_its_pipe_raises_nothing(pair: Pair) -> None:
    with pair[0]:
        pair[0].abort()


def test_a_block_does_not_repeat_an_error(pair: Pair) -> None:
    pair[0].abort()
    with pair[1], pytest.raises(tensorwire.PeerLostError):
        pair[1].recv(timeout=PATIENCE)


def test_secrets_must_match() -> None:
    with pytest.raises(tensorwire.UnauthenticatedError):
        join(tensorwire.Context(secret="one"), tensorwire.Context(secret=b"other"))


def test_a_pipe_keeps_its_context_alive() -> None:
    pair = join(tensorwire.Context(), tensorwire.Context())
    assert cross(pair, bytes(LARGE)).tensors[0].nbytes == LARGE


def test_the_log_goes_to_logging(caplog: pytest.LogCaptureFixture) -> None:
    caplog.set_level(logging.DEBUG, "tensorwire")
    with tensorwire.Context() as context, context.listen("127.0.0.1:0") as listener:
        host, port = listener.address.split(":")
        with socket.create_connection((host, int(port))) as stranger:
            stranger.sendall(b"not the protocol" * 8)
            wait_until(lambda: caplog.records)
    assert caplog.records[0].name == "tensorwire"


def test_get_put_and_revoke() -> None:
    with tensorwire.Context() as context:
        owner, peer = join(context, tensorwire.Context())
        region = context.allocate(16)
        token = owner.expose(region, offset=8, writable=True)
        peer.put(token, [b"ab", b"cd"], offset=2)
        assert bytes(region)[8:] == b"\0\0abcd\0\0"
        pieces = [bytearray(2), bytearray(1)]
        peer.get(token, pieces, offset=[4, 2])
        assert pieces == [b"cd", b"a"]
        with pytest.raises(tensorwire.InvalidArgumentError):
            peer.get(token, pieces, offset=[0])
        owner.revoke(token)
        with pytest.raises(tensorwire.RevokedError):
            peer.get(token, pieces)
        with pytest.raises(tensorwire.InvalidArgumentError, match="read-only"):
            owner.expose(context.register(b"constant"), writable=True)


def test_a_put_does_not_wait_behind_unread_messages() -> None:
    with connected(transports="tcp") as (owner, peer):
        region = owner._context.allocate(64 << 10)
        token = owner.expose(region, writable=True)
        for _ in range(4):
            peer.send([bytes(256 << 10)] * 4)
        with pytest.raises(tensorwire.TimedOutError, match="before it began"):
            peer.send(timeout=0.01)
        peer.put(token, b"p" * region.nbytes, timeout=PATIENCE)
        assert bytes(region) == b"p" * region.nbytes


def test_exposed_memory_lives_until_it_is_revoked() -> None:
    with tensorwire.Context() as context:
        owner, peer = join(context, tensorwire.Context())
        source, copy = np.arange(1000), np.zeros(1000, int)
        alive = weakref.ref(source)
        token = owner.expose(context.register(source))
        del source
        peer.get(token, copy)
        np.testing.assert_array_equal(copy, alive())
        owner.revoke(token)
        assert alive() is None


@pytest.mark.parametrize("end", ["close", "abort"])
def test_the_end_of_a_pipe_frees_what_it_exposed(end: str) -> None:
    with tensorwire.Context() as context:
        owner, _peer = join(context, tensorwire.Context())
        source = np.arange(1000)
        alive = weakref.ref(source)
        owner.expose(context.register(source))
        del source
        getattr(owner, end)()
        assert alive() is None


def test_a_listener_lists_its_addresses() -> None:
    with tensorwire.Context() as context:
        listener = context.listen("127.0.0.1:0")
        assert listener.addresses == [listener.address]

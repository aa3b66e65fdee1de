import asyncio
import subprocess
import threading
import weakref

import numpy as np
import pytest
import tensorwire
from support import LARGE, PATIENCE, script


@pytest.fixture(params=["auto", "tcp"])
def nodes(request):
    with (
        tensorwire.Context(transports=request.param) as one,
        tensorwire.Context(transports=request.param) as other,
    ):
        yield tensorwire.Node(one), tensorwire.Node(other)


def test_any_node_fetches_until_the_ticket_is_withdrawn(nodes):
    owner, other = nodes
    weights = np.arange(LARGE // 8)
    region = owner._context.register(weights[: len(weights) // 2])
    whole = owner.publish({"w": weights, "step": 7})
    part = owner.publish(weights[10:-10])
    assert np.array_equal(other.fetch(part, framework="numpy"), weights[10:-10])
    into = {"w": np.zeros_like(weights)}
    assert asyncio.run(other.fetch_async(whole, into))["step"] == 7
    assert np.array_equal(into["w"], weights)
    assert owner.fetch(bytearray(whole))["w"].nbytes == LARGE
    other.fetch(owner.publish({"raw": b"abc"}), {"raw": (raw := bytearray(3))})
    assert raw == b"abc"
    held = weakref.ref(weights)
    del weights, region
    for ticket in (whole, whole, part):
        assert held() is not None
        owner.withdraw(ticket)
    assert held() is None
    with pytest.raises(tensorwire.RevokedError, match="withdrawn"):
        other.fetch(whole)


def test_no_fetch_succeeds_with_a_mixture(nodes):
    owner, other = nodes
    weights = np.zeros(LARGE // 8)
    latest = [owner.publish(weights)]
    stop = threading.Event()

    def train():
        while not stop.wait(0.001 * (weights[0] % 12)):
            owner.withdraw(latest[0])
            weights[:] += 1
            latest[0] = owner.publish(weights)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        whole = revoked = 0
        for _ in range(100_000):
            try:
                got = other.fetch(latest[0], framework="numpy", timeout=PATIENCE)
                assert got.min() == got.max()
                whole += 1
            except tensorwire.RevokedError:
                revoked += 1
            if min(whole, revoked) >= 10:
                break
        assert min(whole, revoked) >= 10
    finally:
        stop.set()
        trainer.join()


def test_mistakes_and_a_dead_owner_are_prompt_errors(nodes):
    owner, other = nodes
    ticket = owner.publish({"w": np.ones(3)})
    with pytest.raises(ValueError, match="not a ticket"):
        other.fetch(b"junk")
    with pytest.raises(TypeError, match="ticket"):
        other.fetch("junk")
    with pytest.raises(ValueError, match="only its owner"):
        other.withdraw(ticket)
    with pytest.raises(ValueError, match="/w"):
        other.fetch(ticket, {"w": np.ones(4)})
    with pytest.raises(tensorwire.RevokedError):
        other.fetch(ticket[:5] + bytes([ticket[5] ^ 1]) + ticket[6:])
    text = """
        node = tensorwire.Node(tensorwire.Context())
        print(node.publish([bytearray(3)]).hex(), flush=True)
        time.sleep(PATIENCE)
    """
    with subprocess.Popen(script(text), stdout=subprocess.PIPE, text=True) as child:
        theirs = bytes.fromhex(child.stdout.readline())
        assert other.fetch(theirs)[0].nbytes == 3
        child.kill()
    with pytest.raises(ConnectionError, match="a fetch from the node at"):
        other.fetch(theirs)
    owner.close()
    with pytest.raises(tensorwire.ClosedError):
        owner.publish([1])

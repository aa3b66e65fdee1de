"""The coroutines, and what cancelling each leaves behind."""

import asyncio
import contextlib
import time
import weakref
from typing import Any

import numpy as np
import pytest
import tensorwire
from support import LARGE, PATIENCE, Pair, connected


async def cancel_after(turns: int, coroutine: Any) -> Any:
    """Gives its result if it ended within so many turns of the loop, and otherwise None."""
    task = asyncio.ensure_future(coroutine)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        return await task
    return None


def test_every_call_has_a_twin() -> None:
    async def main(context: tensorwire.Context) -> None:
        listener = context.listen("127.0.0.1:0")
        near, far = await asyncio.gather(
            context.connect_async(listener.address), listener.accept_async()
        )
        async with near, far:
            *_, message, _ = await asyncio.gather(
                near.send_async(bytes(LARGE), b"out"),
                far.send_async(bytes(LARGE), b"back"),
                near.recv_async(),
                far.recv_async(bytearray(LARGE)),
            )
            assert message.metadata == b"back"
            await near.send_async(metadata=b"unwanted")
            assert (await far.peek_async()).metadata == b"unwanted"
            await far.discard_async()
            with pytest.raises(TimeoutError):
                await far.recv_async(timeout=0.01)
            token, copy = near.expose(context.allocate(2), writable=True), bytearray(2)
            await far.put_async(token, b"x", offset=1)
            await far.get_async(token, copy)
            assert copy == b"\0x"
            await near.revoke_async(token)
            with pytest.raises(tensorwire.RevokedError):
                await far.get_async(token, copy)

    with tensorwire.Context() as context:
        asyncio.run(asyncio.wait_for(main(context), PATIENCE))


def test_receivers_are_served_in_order(pair: Pair) -> None:
    async def main() -> None:
        receivers = asyncio.gather(*(pair[1].recv_async() for _ in range(50)))
        await asyncio.sleep(0)
        with pytest.raises(tensorwire.TimedOutError):
            await pair[1].recv_async(timeout=0.01)
        for number in range(50):
            await pair[0].send_async(metadata=bytes([number]))
        assert [message.metadata[0] for message in await receivers] == list(range(50))

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


@pytest.mark.parametrize(("size", "use_into"), [(8, False), (8, True), (LARGE, False)])
def test_a_cancelled_recv_loses_no_message(size: int, use_into: bool) -> None:
    async def main(near: tensorwire.Pipe, far: tensorwire.Pipe) -> None:
        for number in range(40):
            sent = bytes([number]) * size
            sending = asyncio.ensure_future(near.send_async(sent))
            await asyncio.sleep(0)
            if number % 3:
                await far.peek_async()
            scratch = bytearray(size) if use_into else None
            message = await cancel_after(number % 8, far.recv_async(scratch))
            if message is None:
                into = bytearray(size) if number % 5 else None
                message = far.recv(into) if number % 2 else await far.recv_async(into)
            assert bytes(message.tensors[0]) == sent
            await sending

    with connected(transports="tcp") as pair:
        asyncio.run(asyncio.wait_for(main(*pair), PATIENCE))


def test_a_cancelled_accept_loses_no_peer() -> None:
    async def main(context: tensorwire.Context) -> None:
        listener = context.listen("127.0.0.1:0")
        accepting = asyncio.ensure_future(listener.accept_async())
        await asyncio.sleep(0)
        near = context.connect(listener.address)
        near.send(metadata=b"hello")
        await cancel_after(0, accepting)
        assert listener.accept(timeout=PATIENCE).recv(timeout=PATIENCE).metadata == b"hello"

    with tensorwire.Context() as context:
        asyncio.run(main(context))


def test_a_send_holds_its_tensors_until_it_ends(pair: Pair) -> None:
    async def main() -> None:
        tensors = [np.full(LARGE, 3, np.uint8)]
        alive = weakref.ref(tensors[0])
        sending = asyncio.ensure_future(pair[0].send_async(tensors))
        await pair[1].peek_async()
        tensors.clear()
        assert alive() is not None
        assert (np.from_dlpack((await pair[1].recv_async()).tensors[0]) == 3).all()
        await sending
        assert alive() is None

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_cancelled_send_never_delivers_later_content(pair: Pair) -> None:
    async def main() -> None:
        source = np.zeros(LARGE, np.uint8)
        sending = asyncio.ensure_future(pair[0].send_async(source))
        await pair[1].peek_async()
        await cancel_after(0, sending)
        source[:] = 1
        with pytest.raises(tensorwire.CancelledError, match="withdrawn"):
            await pair[1].recv_async()
        await pair[0].send_async(metadata=b"next")
        assert (await pair[1].recv_async()).metadata == b"next"

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_timeout_holds_while_the_turn_changes_hands(pair: Pair) -> None:
    async def main() -> None:
        waiting = asyncio.ensure_future(pair[1].recv_async())
        with pytest.raises(tensorwire.TimedOutError):
            await pair[1].recv_async(timeout=0.01)
        with pytest.raises(tensorwire.TimedOutError):
            await pair[1].recv_async(timeout=0.01)
        waiting.cancel()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


@pytest.mark.parametrize("blocking", [False, True])
def test_a_block_raises_a_failed_close_once(pair: Pair, blocking: bool) -> None:
    async def block() -> None:
        if blocking:
            with pair[0]:
                return
        async with pair[0]:
            return

    async def main() -> None:
        sending = asyncio.ensure_future(pair[0].send_async(bytes(LARGE)))
        await pair[1].peek_async()
        pair[1].abort()
        with pytest.raises(tensorwire.PeerLostError):
            await block()
        await block()
        await asyncio.gather(sending, return_exceptions=True)

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_one_tasks_cancelled_send_spares_the_others(transport: str) -> None:
    async def main(near: tensorwire.Pipe, far: tensorwire.Pipe) -> None:
        sends = [
            asyncio.ensure_future(near.send_async(bytes(LARGE), name)) for name in (b"a", b"b")
        ]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(near.send_async(bytes(LARGE), b"late"), 0.01)
        await cancel_after(0, sends[0])
        await near.send_async(metadata=b"c", timeout=0.01)
        assert [(await far.recv_async()).metadata for _ in range(2)] == [b"b", b"c"]
        await sends[1]

    with connected(transports=transport) as pair:
        asyncio.run(asyncio.wait_for(main(*pair), PATIENCE))


@pytest.mark.parametrize("call", ["send_async", "recv_async"])
def test_the_cost_of_cancelling_does_not_grow_with_the_queue(pair: Pair, call: str) -> None:
    async def cost_of_one(count: int) -> float:
        tasks = [asyncio.ensure_future(getattr(pair[0], call)()) for _ in range(count)]
        await asyncio.sleep(0)
        costs = []
        for _ in range(5):
            newest = [tasks.pop() for _ in range(100)]
            start = time.process_time()
            for task in newest:
                task.cancel()
            await asyncio.wait(newest)
            costs.append(time.process_time() - start)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return min(costs)

    for _ in range(4):
        pair[0].send([bytes(256 << 10)] * 4)  # Later sends wait for the peer to receive.
    # A scan would cost 60 times as much in the longer queue.
    assert asyncio.run(cost_of_one(20_000)) < 5 * asyncio.run(cost_of_one(600))

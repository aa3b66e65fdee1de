"""Pending `recv_async` calls overlap their round trips.

The sender stops once its descriptors have left, so each read that is under way then has been asked
for within one round trip.
"""

import asyncio
import os
import signal
import subprocess
import time

import pytest
import tensorwire
from support import PATIENCE, script

COUNT = 12
# Just too large to travel with its descriptor.
SIZE = 257 << 10

SENDER = f"""
async def main():
    sends = [
        asyncio.ensure_future(pipe.send_async(bytes([number]) * {SIZE}, bytes([number])))
        for number in range({COUNT})
    ]
    await asyncio.sleep(0)
    wait_until(lambda: [call.state for call in pipe.pending()] == ["awaiting_peer"] * {COUNT})
    pipe.get(token, bytearray(1))  # Its request leaves behind the descriptors.
    os.kill(os.getpid(), signal.SIGSTOP)
    await asyncio.gather(*sends, return_exceptions=True)

with tensorwire.Context(transports="tcp", channels="inline,stream") as context:
    with context.connect(sys.argv[1]) as pipe:
        token = pipe.recv().metadata
        asyncio.run(main())
"""


@pytest.fixture
def offered():
    """A pipe that has COUNT descriptors, and a function that lets their tensors come."""
    with tensorwire.Context() as context, context.listen("127.0.0.1:0") as listener:
        sender = subprocess.Popen(script(SENDER, listener.address))
        try:
            pipe = listener.accept(timeout=PATIENCE)
            pipe.send(metadata=pipe.expose(context.allocate(1)))
            os.waitpid(sender.pid, os.WUNTRACED)
            yield pipe, lambda: sender.send_signal(signal.SIGCONT)
        finally:
            sender.kill()
            sender.wait()


async def until_reading(pipe, count):
    end = time.monotonic() + PATIENCE
    while sum(call.kind == "read" for call in pipe.pending()) != count:
        assert time.monotonic() < end, pipe.pending()
        await asyncio.sleep(0.001)


def numbers_of(messages):
    for message in messages:
        assert bytes(message.tensors[0]) == message.metadata * SIZE
    return [message.metadata[0] for message in messages]


def run(coroutine):
    asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


@pytest.mark.parametrize("use_into", [False, True])
def test_every_pending_call_has_its_read_under_way_and_no_more(offered, use_into):
    pipe, resume = offered
    buffers = [bytearray(SIZE) if use_into else None for _ in range(COUNT + 1)]

    async def main():
        tasks = []
        for into in buffers[:COUNT]:
            tasks.append(asyncio.ensure_future(pipe.recv_async(into)))
            await until_reading(pipe, len(tasks))
        # No message is left for this one.
        last = asyncio.ensure_future(pipe.recv_async(buffers[COUNT]))
        await asyncio.sleep(0)
        resume()
        assert numbers_of(await asyncio.gather(*tasks)) == list(range(COUNT))
        with pytest.raises(tensorwire.ClosedError):
            await last

    run(main())
    assert not use_into or buffers[:COUNT] == [bytes([number]) * SIZE for number in range(COUNT)]
    assert pipe.stats().errors == 0


def test_calls_that_give_up_leave_their_messages_to_the_next_in_order(offered):
    pipe, resume = offered

    async def main():
        tasks = [
            asyncio.ensure_future(pipe.recv_async(bytearray(SIZE) if place % 2 else None))
            for place in range(COUNT)
        ]
        await until_reading(pipe, COUNT)
        cancelled = [tasks.pop(place) for place in (11, 6, 3, 0)]
        for task in cancelled:
            task.cancel()
        await asyncio.wait(cancelled)
        resume()
        assert numbers_of(await asyncio.gather(*tasks)) == list(range(8))

    run(main())
    assert tensorwire.wait([pipe], 0) == [pipe]
    assert pipe.peek().metadata == bytes([8])
    pipe.discard(timeout=PATIENCE)
    rest = [pipe.recv(into, timeout=PATIENCE) for into in (None, bytearray(SIZE), None)]
    assert numbers_of(rest) == [9, 10, 11]


def test_a_call_that_its_message_does_not_suit_fails_alone(offered):
    pipe, resume = offered

    async def main():
        tasks = [
            asyncio.ensure_future(pipe.recv_async(into))
            for into in (None, None, bytearray(1), "no tensor", None)
        ]
        await until_reading(pipe, 2)
        resume()
        *early, small, wrong, last = await asyncio.gather(*tasks, return_exceptions=True)
        assert isinstance(small, tensorwire.InvalidArgumentError)
        assert isinstance(wrong, (TypeError, tensorwire.InvalidArgumentError))
        assert numbers_of([*early, last]) == [0, 1, 2]

    run(main())


def test_a_message_is_not_read_ahead_for_a_discard(offered):
    pipe, resume = offered

    async def main():
        calls = asyncio.gather(pipe.recv_async(), pipe.discard_async(), pipe.recv_async())
        await until_reading(pipe, 1)
        resume()
        first, _, third = await calls
        assert numbers_of([first, third]) == [0, 2]

    run(main())
    assert pipe.stats().messages_received == 2

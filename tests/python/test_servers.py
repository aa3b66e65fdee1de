import asyncio
import logging
import weakref

import numpy as np
import pytest
import tensorwire
from support import LARGE, PATIENCE, join, wait_until


def test_both_ends_may_start_large_transfers_first(pair):
    sends = [pipe.isend(np.full(LARGE, end, np.uint8)) for end, pipe in enumerate(pair)]
    with pytest.raises(tensorwire.TimedOutError, match="goes on"):
        sends[0].wait(0.01)
    target = np.zeros(LARGE, np.uint8)
    receives = [pair[0].irecv(target), pair[1].irecv()]
    assert [work.wait(PATIENCE) for work in sends] == [None, None]
    assert [work.wait(PATIENCE).tensors[0].nbytes for work in receives] == [LARGE, LARGE]
    assert target.all()


def test_an_isend_outlives_its_work_and_its_pipe_and_then_frees_its_tensor():
    with tensorwire.Context() as context:
        near, far = join(context, context)
        tensor = np.ones(LARGE, np.uint8)
        held = weakref.ref(tensor)
        near.isend(tensor)
        del near, tensor
        assert far.recv(timeout=PATIENCE).tensors[0].nbytes == LARGE
        wait_until(lambda: held() is None)


def test_irecv_keeps_its_place_and_can_be_cancelled_or_dropped(pair):
    near, far = pair
    unwanted = far.irecv()
    unwanted.cancel()
    with pytest.raises(tensorwire.CancelledError):
        unwanted.wait(PATIENCE)
    for _ in range(20):
        works = [far.irecv() for _ in range(3)]
        for number in range(4):
            near.isend(bytes(LARGE if number == 1 else 1), b"%d" % number)
        assert far.recv(timeout=PATIENCE).metadata == b"3"
        assert [work.wait().metadata for work in works] == [b"0", b"1", b"2"]

    async def awaited():
        work = far.irecv()
        await near.isend(bytes(LARGE), b"last")
        return await work

    assert asyncio.run(awaited()).metadata == b"last"


def test_iteration_ends_with_an_orderly_close_alone(pair):
    near, far = pair
    assert "'far' at 127.0.0.1" in repr(near)
    assert "shm" in repr(near)
    near.send(metadata=b"one")
    near.close()
    assert [message.metadata for message in far] == [b"one"]
    assert "ended: closed" in repr(far)
    with tensorwire.Context() as context:
        near, far = join(context, context)
        near.abort()
        with pytest.raises(tensorwire.PeerLostError):
            list(far)


def test_a_server_of_tasks_which_never_starves_the_others():
    async def echo(pipe):
        async with pipe:
            async for message in pipe:
                await pipe.send_async(message.tensors)

    async def main():
        async with tensorwire.Context() as context, context.listen("127.0.0.1:0") as listener:
            client = await context.connect_async(listener.address)
            async for pipe in listener:
                server = asyncio.create_task(echo(pipe))
                listener.close()
            other = asyncio.Event()
            asyncio.get_running_loop().call_soon(other.set)
            for number in range(500):
                await client.send_async(np.array(number))
            assert other.is_set()
            into = np.array(0)
            for number in range(500):
                await client.recv_async(into)
                assert into == number
            await client.close_async()
            await server

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_every_option_is_a_keyword():
    tensorwire.Context(lanes="2", log_level=logging.INFO, rdma_pkey="0x8001").close()
    for name, value in {
        "lanes": 99,
        "rdma_timeout": 0,
        "rdma_queue_pairs": "x",
        "log_level": "loud",
    }.items():
        with pytest.raises(ValueError, match=f"(?i){name.removeprefix('rdma_')[:5]}"):
            tensorwire.Context(**{name: value})


def test_paged_transfers(pair):
    near, far = pair
    theirs = np.arange(32, dtype=np.int64).reshape(2, 8, 2)
    token = far.expose(far._context.register(theirs), writable=True)
    own = np.zeros((8, 2), np.int64)
    near.get(token, own, blocks=(np.array([7, 2, 3], np.int32), range(3)), block_bytes=16)
    assert own[:4].tolist() == [[14, 15], [4, 5], [6, 7], [0, 0]]
    asyncio.run(
        near.put_async(token, [own, own], offset=[0, 128], blocks=([1], [0]), block_bytes=16)
    )
    assert theirs[:, 1].tolist() == [[14, 15], [14, 15]]
    with pytest.raises(ValueError, match="several pools"):
        near.get(token, [own, own], blocks=([1], [0]), block_bytes=16)
    for blocks, size, text in (
        (([0], [8]), 16, "no local block 8 in a pool of 8"),
        (([-1], [0]), 16, "no remote block -1"),
        (([16], [0]), 16, "256"),
        (([0, 1], [0]), 16, "2 remote numbers, but 1"),
        (([0.5], [0]), 16, "integers"),
        (([0], [0]), None, "both"),
        (([0], [0]), 0, "is 0"),
    ):
        with pytest.raises(ValueError, match=text):
            near.get(token, own, blocks=blocks, block_bytes=size)

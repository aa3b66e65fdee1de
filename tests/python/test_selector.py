"""Waiting on many pipes and listeners at once."""

import asyncio
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorwire
from support import LARGE, PATIENCE, Pair, join, run_script, script


@pytest.fixture
def contexts():
    with tensorwire.Context() as clients, tensorwire.Context() as server:
        yield clients, server


def test_one_thread_serves_many_clients(contexts):
    clients, context = contexts
    listener = context.listen("127.0.0.1:0")

    def ask(number):
        with clients.connect(listener.address) as pipe:
            for _ in range(5):
                pipe.send(metadata=bytes([number]))
                assert pipe.recv(timeout=PATIENCE).metadata == bytes([number]) * 2

    with ThreadPoolExecutor(8) as pool, tensorwire.Selector(context, [listener]) as selector:
        answers = pool.map(ask, range(24))
        ended = 0
        while ended < 24:
            ready = selector.wait(timeout=PATIENCE)
            assert ready
            for member in ready:
                try:
                    if member is listener:
                        selector.add(listener.accept(timeout=0))
                    else:
                        member.send(metadata=member.recv(timeout=0).metadata * 2)
                except tensorwire.ClosedError:
                    selector.remove(member)
                    ended += 1
        list(answers)
        assert (len(selector), selector.wait(timeout=0.01)) == (1, [])


def test_wait_takes_a_list_of_any_contexts(pair: Pair):
    near, far = pair
    assert tensorwire.wait([]) == tensorwire.wait(pair, 0) == tensorwire.wait([far], 0.01) == []
    assert tensorwire.wait(pair, 0.01) == []
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tensorwire.wait, pair)
        near.send()
        assert waiting.result(PATIENCE) == [far]
    far.peek()
    assert tensorwire.wait(pair, 0) == [far]
    far.recv()
    assert tensorwire.wait(pair, 0) == []
    near._context.close()
    assert tensorwire.wait([near], 0) == [near]
    assert tensorwire.wait([far], PATIENCE) == [far]


def test_a_task_can_wait_and_be_cancelled(contexts):
    near, far = join(*contexts)
    selector = tensorwire.Selector(contexts[1], [far])

    async def main():
        assert await selector.wait_async(timeout=0.01) == []
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(selector.wait_async(), 0.01)
        asyncio.get_running_loop().call_later(0.01, near.send)
        assert await selector.wait_async(timeout=PATIENCE) == [far]
        far.recv()
        asyncio.get_running_loop().call_later(0.01, selector.close)
        with pytest.raises(tensorwire.ClosedError):
            await selector.wait_async()

    asyncio.run(main())


@pytest.mark.parametrize("in_a_task", [False, True])
def test_a_message_that_outlasted_recv_keeps_its_pipe_ready(in_a_task):
    sending = """
        with tensorwire.Context(channels="inline,stream") as context:
            context.connect(sys.argv[1]).send(bytes(LARGE))
            sys.stdin.read()
    """
    with (
        tensorwire.Context() as context,
        context.listen("127.0.0.1:0") as listener,
        subprocess.Popen(script(sending, listener.address), stdin=subprocess.PIPE) as sender,
    ):
        pipe = listener.accept(timeout=PATIENCE)
        selector = tensorwire.Selector(context, [pipe])
        assert selector.wait(timeout=PATIENCE) == [pipe]
        sender.send_signal(signal.SIGSTOP)
        try:
            os.waitpid(sender.pid, os.WUNTRACED)
            with pytest.raises(tensorwire.TimedOutError):
                asyncio.run(pipe.recv_async(timeout=0)) if in_a_task else pipe.recv(timeout=0)
        finally:
            sender.send_signal(signal.SIGCONT)
        assert selector.wait(timeout=0) == [pipe]
        assert pipe.recv(timeout=PATIENCE).tensors[0].nbytes == LARGE


def test_a_message_withdrawn_after_it_was_reported_fails_recv_and_does_not_block_it(contexts):
    near, far = join(*contexts)
    selector = tensorwire.Selector(contexts[1], [far])

    async def withdraw_once_reported():
        sending = asyncio.ensure_future(near.send_async(bytes(LARGE)))
        assert await selector.wait_async(timeout=PATIENCE) == [far]
        sending.cancel()
        await asyncio.wait([sending])

    asyncio.run(withdraw_once_reported())
    with pytest.raises(tensorwire.CancelledError, match="withdrawn"):
        far.recv(timeout=PATIENCE)
    assert (far.closed, selector.wait(timeout=0)) == (False, [])


def test_mistakes_are_named(pair: Pair):
    selector = tensorwire.Selector(pair[0]._context)
    with pytest.raises(tensorwire.InvalidArgumentError, match="own context"):
        selector.add(pair[1])
    assert len(selector) == 0
    with pytest.raises(TypeError, match="`member` must be a Pipe or a Listener, not str"):
        tensorwire.wait(["pipe"])
    with pytest.raises(TypeError, match="`context` must be a Context, not tuple"):
        tensorwire.Selector(pair)


def test_a_signal_interrupts_a_wait():
    run_script("""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with connected() as pair:
            for members in pair, pair[:1]:
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.01)
                    tensorwire.wait(members)
                    sys.exit("the wait ended by itself")
                except KeyboardInterrupt:
                    pass
    """)

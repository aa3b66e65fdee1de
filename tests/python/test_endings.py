"""Time-outs in mid-transfer, ended pipes, forked children, and a shortage of threads."""

import asyncio
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorwire
from support import LARGE, PATIENCE, Pair, run_script, script, wait_until

SENDER = """
with tensorwire.Context(transports="tcp", channels="inline,stream") as context:
    with context.connect(sys.argv[1]) as pipe:
        outcome = b"next"
        try:
            pipe.send(bytes(range(256)) * (LARGE // 256), b"slow")
        except tensorwire.DiscardedError:
            outcome = b"discarded"
        pipe.send(metadata=outcome)
"""


@pytest.fixture
def stalled():
    """A pipe whose next message has begun to arrive, and a function that lets the rest come."""
    with tensorwire.Context() as context, context.listen("127.0.0.1:0") as listener:
        sender = subprocess.Popen(script(SENDER, listener.address))
        try:
            pipe = listener.accept(timeout=PATIENCE)
            pipe.peek(timeout=PATIENCE)
            sender.send_signal(signal.SIGSTOP)
            os.waitpid(sender.pid, os.WUNTRACED)
            yield pipe, lambda: sender.send_signal(signal.SIGCONT)
        finally:
            sender.kill()
            sender.wait()


def on_this_thread(pipe, timeout):
    return pipe.recv(timeout=timeout)


def on_another_thread(pipe, timeout):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(pipe.recv, timeout=timeout).result()


def in_a_task(pipe, timeout):
    return asyncio.run(pipe.recv_async(timeout=timeout))


@pytest.mark.parametrize("receive", [on_this_thread, on_another_thread, in_a_task])
def test_a_message_that_outlasts_recv_goes_to_a_later_call(stalled, receive):
    pipe, resume = stalled
    for _ in range(2):
        with pytest.raises(tensorwire.TimedOutError, match="still arriving"):
            receive(pipe, 0.01)
    assert (pipe.closed, pipe.error) == (False, None)
    resume()
    message = receive(pipe, PATIENCE)
    assert message.metadata == b"slow"
    assert bytes(message.tensors[0]) == bytes(range(256)) * (LARGE // 256)
    assert receive(pipe, PATIENCE).metadata == b"next"
    assert pipe.stats().errors == 0


def test_a_pipe_can_be_dropped_while_a_message_is_arriving():
    run_script("""
        import warnings
        warnings.simplefilter("ignore")
        context = tensorwire.Context(channels="inline,stream")
        listener = context.listen("127.0.0.1:0")
        address = listener.address
        if (child := os.fork()) == 0:
            tensorwire.Context().connect(address).send(bytes(LARGE))
            os._exit(0)
        pipe = listener.accept()
        pipe.peek()
        os.kill(child, signal.SIGSTOP)
        os.waitpid(child, os.WUNTRACED)
        try:
            pipe.recv(timeout=0)
        except tensorwire.TimedOutError:
            del pipe
        else:
            sys.exit("the message came")
        os.kill(child, signal.SIGKILL)
    """)


def time_out_into(pipe, into):
    with pytest.raises(tensorwire.TimedOutError, match="dropped"):
        pipe.recv(into, timeout=0.01)


def interrupt_into(pipe, into):
    def interrupt():
        wait_until(lambda: [call for call in pipe.pending() if call.state == "moving"])
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            pipe.recv(into, timeout=PATIENCE)
    signal.signal(signal.SIGINT, before)


def cancel_into(pipe, into):
    async def main():
        receiving = asyncio.ensure_future(pipe.recv_async(into))
        await asyncio.sleep(0)
        wait_until(lambda: [call for call in pipe.pending() if call.state == "moving"])
        receiving.cancel()
        await asyncio.wait([receiving])

    asyncio.run(main())


@pytest.mark.parametrize("give_up", [time_out_into, interrupt_into, cancel_into])
def test_giving_up_on_a_transfer_into_the_callers_memory_drops_that_message(stalled, give_up):
    pipe, resume = stalled
    into = bytearray(LARGE)
    give_up(pipe, into)
    assert (pipe.error, pipe.pending()) == (None, [])
    resume()
    assert pipe.recv(timeout=PATIENCE).metadata == b"discarded"
    assert into == bytes(LARGE)


def test_a_pipe_that_a_time_out_ended_raises_no_more_time_outs(stalled):
    pipe, _ = stalled
    with pipe:
        with pytest.raises(tensorwire.TimedOutError):
            pipe.close(timeout=0.01)
        assert pipe.closed
        assert isinstance(pipe.error, tensorwire.PeerLostError)
        for call in (pipe.recv, pipe.peek, pipe.discard, pipe.send, pipe.close):
            with pytest.raises(ConnectionError) as raised:
                call(timeout=0)
            assert not isinstance(raised.value, TimeoutError)


def test_closed_and_error_follow_each_kind_of_end(pair: Pair):
    near, far = pair
    near.send(metadata=b"last")
    near.close()
    wait_until(lambda: far.closed)
    assert type(near.error) is type(far.error) is tensorwire.ClosedError
    assert far.recv().metadata == b"last"


def test_an_aborted_pipe_raises_a_connection_error(pair: Pair):
    pair[0].abort()
    assert isinstance(pair[0].error, tensorwire.CancelledError)
    with pytest.raises(ConnectionError):
        pair[0].recv()


def test_a_forked_child_is_refused_whatever_the_parent_was_doing():
    run_script("""
        import warnings
        warnings.simplefilter("ignore")
        with connected() as (near, far):
            near.send()
            far.peek()
            receiver = threading.Thread(target=near.recv, daemon=True)
            receiver.start()
            def has_the_turn():
                try:
                    near.peek(timeout=0)
                except tensorwire.TimedOutError as error:
                    return "behind another" in str(error)
            wait_until(has_the_turn)
            if (child := os.fork()) == 0:
                signal.alarm(PATIENCE // 2)
                for pipe in near, far:
                    assert "inherited" in str(pipe.error)
                    for name in "recv", "peek", "discard", "send", "close":
                        twin = getattr(pipe, name + "_async")
                        for call in getattr(pipe, name), lambda: asyncio.run(twin()):
                            try:
                                call()
                            except tensorwire.InvalidArgumentError as error:
                                assert "inherited" in str(error)
                            else:
                                os._exit(1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            far.send()
            receiver.join()
    """)


@pytest.mark.parametrize("spare", range(6))
def test_running_out_of_threads_is_an_error_or_no_matter(spare):
    if os.geteuid() != 0:
        pytest.skip("it takes root to become a user who has no other processes")
    outcome = run_script(f"""
        import logging, resource
        logging.disable()
        resource.setrlimit(resource.RLIMIT_NPROC, ({spare + 1},) * 2)
        os.setuid(1_000_000 + os.getpid())
        try:
            with tensorwire.Context() as context, context.listen("127.0.0.1:0") as listener:
                near = context.connect(listener.address)
                near.send(b"x")
                listener.accept().recv(bytearray(1))
            print("worked")
        except (tensorwire.ResourceExhaustedError, tensorwire.PeerLostError) as error:
            print(error)
    """)
    # One each for the log, the context and the heartbeats. That for Ctrl-C can be done without.
    assert ("worked" if spare >= 3 else "cannot start a thread") in outcome

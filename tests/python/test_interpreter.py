"""Signals, fork and exit, each in an interpreter of its own."""

import subprocess
import sys
import textwrap

import pytest
from support import PATIENCE, run_script

INTERRUPT = """
    def interrupt_when(condition):
        def watch():
            wait_until(condition)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=watch).start()

    def interrupt_soon():
        start = time.monotonic()
        interrupt_when(lambda: time.monotonic() > start + 0.05)

    def assert_interrupted(call, *arguments):
        try:
            call(*arguments)
        except KeyboardInterrupt:
            return
        raise AssertionError("the call returned")

    signal.signal(signal.SIGINT, signal.default_int_handler)
"""
RAISING_HANDLER = """
    signal.signal(signal.SIGINT, lambda *arguments: signal.default_int_handler(*arguments))
"""


def test_ctrl_c_ends_a_wait_and_spares_the_pipe() -> None:
    run_script(
        INTERRUPT
        + """
    with connected() as pair, tensorwire.Context() as context:
        for call in (pair[1].recv, pair[1].peek, context.listen("127.0.0.1:0").accept):
            interrupt_soon()
            assert_interrupted(call)
        cross(pair, bytes(LARGE))
    """
    )


@pytest.mark.parametrize("handler", ["", RAISING_HANDLER], ids=["default", "own"])
def test_ctrl_c_ends_a_send_that_the_peer_does_not_take(handler: str) -> None:
    run_script(
        INTERRUPT
        + handler
        + """
    for _ in range(2):
        with connected() as (near, far):
            interrupt_when(far.peek)
            assert_interrupted(near.send, bytes(LARGE))
            far.discard()
            cross((near, far), b"next")
        signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
    """
    )


def test_ctrl_c_spares_the_pipe_of_a_send_that_has_not_begun() -> None:
    run_script(
        INTERRUPT
        + """
    def flood():
        while True:
            near.send(bytes(200_000))

    def is_stalled():
        before = near.stats()
        time.sleep(0.05)
        return before.queued_messages and near.stats() == before

    with connected() as (near, far):
        interrupt_when(is_stalled)
        assert_interrupted(flood)
        for _ in range(near.stats().messages_sent):
            far.recv()
        near.send(metadata=b"next")
        assert far.recv().metadata == b"next"
    """
    )


def test_a_handler_that_does_not_raise_lets_a_transfer_finish() -> None:
    run_script(
        INTERRUPT
        + """
    with connected() as (near, far):
        near.send()
        far.recv()
        signal.signal(signal.SIGINT, lambda *_: far.recv())
        interrupt_when(far.peek)
        near.send(bytes(LARGE))
    """
    )


def test_exit_with_open_pipes_and_blocked_threads_is_quiet() -> None:
    output = run_script(
        """
    context = tensorwire.Context()
    listener = context.listen("127.0.0.1:0")
    near, far = context.connect(listener.address), listener.accept()
    near.expose(context.register(bytearray(100)), writable=True)

    def chatter():
        while True:
            near.stats()

    for call in (near.recv, listener.accept, chatter, lambda: near.send(bytes(LARGE))):
        threading.Thread(target=call, daemon=True).start()
    far.peek()
    print("done")
    """
    )
    assert output == "done\n"


def test_a_later_exit_handler_can_join_a_thread_that_was_receiving() -> None:
    program = """
        import atexit, threading
        atexit.register(lambda: thread.join())
        import tensorwire

        def receive():
            try:
                listener.accept().recv()
            except tensorwire.ClosedError:
                print("closed")

        context = tensorwire.Context()
        listener = context.listen("127.0.0.1:0")
        thread = threading.Thread(target=receive, daemon=True)
        thread.start()
        near = context.connect(listener.address)
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE) == "closed\n"


def test_any_signals_handler_runs_during_a_stalled_send() -> None:
    run_script(
        """
    with connected() as (near, far):
        signal.signal(signal.SIGALRM, lambda *_: far.recv())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        near.send(bytes(LARGE))
    """
    )


def test_a_coroutine_may_be_dropped_in_flight() -> None:
    run_script(
        """
    async def main():
        sending = near.send_async(bytearray(LARGE))
        sending.send(None)
        await far.peek_async()

    with connected() as (near, far):
        asyncio.run(main())
        assert near.stats().queued_messages == 0
    """
    )


@pytest.mark.parametrize("size", ["1", "LARGE"])
def test_a_forked_child_makes_its_own_context_and_leaves_the_parents_alone(size: str) -> None:
    run_script(
        f"""
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    with connected() as pair:
        cross(pair, b"before")
        if os.fork() == 0:
            try:
                pair[0].send(bytes({size}))
            except tensorwire.InvalidArgumentError:
                with connected() as own:
                    cross(own, bytes(LARGE))
                sys.exit(0)
            sys.exit(1)
        assert os.wait()[1] == 0
        assert bytes(cross(pair, b"after").tensors[0]) == b"after"
    """
    )

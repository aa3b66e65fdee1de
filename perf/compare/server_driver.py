"""Measures echo servers in Python, each on one thread. See jobs.py.

LIBRARY is tensorwire or pyzmq. A case's senders are the clients, which share one thread, and each
has one request under way. In the test "asyncio", one client and the server are coroutines.
"""

import asyncio
import importlib
import tempfile
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Any

from jobs import Case, Outcome, forked, main, repeat


def time_rounds(case: Case, one_round: Callable[[bytes], list[Any]]) -> Outcome:
    request = bytes(range(256)) * (case.lengths[0] // 256)

    def run(rounds: int) -> None:
        for _ in range(rounds):
            replies = one_round(request)
        if [bytes(reply) for reply in replies] != [request] * case.senders:
            raise OSError("wrong bytes arrived")

    outcome = repeat(run, case.seconds)
    return outcome | {"messages": case.senders * int(str(outcome["messages"]))}


def time_echoes(
    case: Case, loop: asyncio.AbstractEventLoop, echo: Callable[[bytes], Awaitable[Any]]
) -> Outcome:
    request = bytes(range(256)) * (case.lengths[0] // 256)

    async def run(count: int) -> None:
        for _ in range(count):
            reply = await echo(request)
        if bytes(reply) != request:
            raise OSError("wrong bytes arrived")

    return repeat(lambda count: loop.run_until_complete(run(count)), case.seconds)


def with_tensorwire(case: Case) -> Outcome:
    tensorwire = importlib.import_module("tensorwire")

    async def serve_async(pipe: Any) -> None:
        async for message in pipe:
            await pipe.send_async(message.tensors)

    def serve(line: Connection) -> None:
        context = tensorwire.Context()
        listener = context.listen("127.0.0.1:0")
        line.send(listener.address)
        pipes = [listener.accept() for _ in range(case.senders)]
        if case.test == "asyncio":
            asyncio.run(serve_async(pipes[0]))
        selector = tensorwire.Selector(context, pipes)
        while True:
            for pipe in selector.wait():
                pipe.send(pipe.recv().tensors)

    def one_round(request: bytes) -> list[Any]:
        for pipe in pipes:
            pipe.send(request)
        return [pipe.recv().tensors[0] for pipe in pipes]

    async def echo(request: bytes) -> Any:
        await pipes[0].send_async(request)
        return (await pipes[0].recv_async()).tensors[0]

    with forked(serve) as line:
        context, address = tensorwire.Context(), line.recv()
        pipes = [context.connect(address) for _ in range(case.senders)]
        if case.test == "asyncio":
            outcome = time_echoes(case, asyncio.new_event_loop(), echo)
        else:
            outcome = time_rounds(case, one_round)
    return outcome | {"version": tensorwire.__version__}


def with_pyzmq(case: Case) -> Outcome:
    """Over Unix sockets, which are its fastest between processes."""
    zmq = importlib.import_module("zmq")
    is_async = case.test == "asyncio"
    make_context = importlib.import_module("zmq.asyncio").Context if is_async else zmq.Context

    async def serve_async(socket: Any) -> None:
        while True:
            await socket.send(await socket.recv())

    def serve(line: Connection, address: str) -> None:
        socket = make_context().socket(zmq.PAIR if is_async else zmq.ROUTER)
        socket.bind(address)
        line.send(None)
        if is_async:
            asyncio.run(serve_async(socket))
        while True:
            socket.send(socket.recv(), zmq.SNDMORE)
            socket.send(socket.recv())

    def one_round(request: bytes) -> list[Any]:
        for socket in sockets:
            socket.send(request)
        return [socket.recv() for socket in sockets]

    async def echo(request: bytes) -> Any:
        await sockets[0].send(request)
        return await sockets[0].recv()

    with tempfile.TemporaryDirectory() as folder, forked(serve, f"ipc://{folder}/echo") as line:
        line.recv()
        context = make_context()
        sockets = [
            context.socket(zmq.PAIR if is_async else zmq.DEALER) for _ in range(case.senders)
        ]
        for socket in sockets:
            socket.connect(f"ipc://{folder}/echo")
        if is_async:
            outcome = time_echoes(case, asyncio.new_event_loop(), echo)
        else:
            outcome = time_rounds(case, one_round)
        context.destroy(linger=0)
    return outcome | {"version": zmq.__version__}


if __name__ == "__main__":
    main({"tensorwire": with_tensorwire, "pyzmq": with_pyzmq}, __doc__)

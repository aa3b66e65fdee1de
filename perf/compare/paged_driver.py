"""Measures gets and puts of scattered blocks from Python. See jobs.py.

LIBRARY is tensorwire-allocated, tensorwire-registered, nixl or mooncake. Every other block of each
pool is moved, in a shuffled order, as in the C++. Each call is given its block numbers afresh.
"""

import importlib
import importlib.metadata
import mmap
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy  # type: ignore[import-not-found, unused-ignore]
from jobs import Case, Outcome, forked, main, repeat

# Moves the blocks of these numbers.
Move = Callable[[Any], object]


class Side:
    """One end: its pool, and what the other end needs to reach it."""

    package = "tensorwire"

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.blocks, self.block_bytes = blocks, block_bytes
        memory = mmap.mmap(-1, blocks * block_bytes, flags=mmap.MAP_PRIVATE)
        self.pool: Any = numpy.frombuffer(memory, numpy.uint64).reshape(blocks, -1)

    def offer(self, line: Connection) -> None:
        raise NotImplementedError

    def reach(self, line: Connection, gets: bool) -> Move:
        raise NotImplementedError

    def version(self) -> str:
        return importlib.metadata.version(self.package)


class Tensorwire(Side):
    def __init__(self, blocks: int, block_bytes: int, *, allocated: bool) -> None:
        super().__init__(blocks, block_bytes)
        self.library = importlib.import_module("tensorwire")
        self.context = self.library.Context()
        if allocated:
            self.region = self.context.allocate(self.pool.nbytes)
            self.pool = numpy.frombuffer(self.region, numpy.uint64).reshape(blocks, -1)
        else:
            self.region = self.context.register(self.pool)

    def offer(self, line: Connection) -> None:
        listener = self.context.listen("127.0.0.1:0")
        line.send(listener.address)
        self.pipe = listener.accept()
        line.send(self.pipe.expose(self.region, writable=True))

    def reach(self, line: Connection, gets: bool) -> Move:
        pipe = self.context.connect(line.recv())
        call, token = pipe.get if gets else pipe.put, line.recv()
        return lambda ids: call(token, self.pool, blocks=(ids, ids), block_bytes=self.block_bytes)

    def version(self) -> str:
        return str(self.library.__version__)


class Nixl(Side):
    """By its fastest calls: lists that are prepared once, and then indexed."""

    package = "nixl-cu12"

    def start(self, name: str) -> Any:
        api = importlib.import_module("nixl_cu12._api")
        self.agent = api.nixl_agent(name, api.nixl_agent_config())
        start = self.pool.ctypes.data
        self.agent.register_memory([(start, self.pool.nbytes, 0, "")], "DRAM")
        return [(start + at * self.block_bytes, self.block_bytes, 0) for at in range(self.blocks)]

    def offer(self, line: Connection) -> None:
        blocks = self.start("owner")
        line.send((self.agent.get_agent_metadata(), blocks))

    def reach(self, line: Connection, gets: bool) -> Move:
        own_blocks = self.start("caller")
        agent, (metadata, their_blocks) = self.agent, line.recv()
        theirs = agent.prep_xfer_dlist(agent.add_remote_agent(metadata), their_blocks, "DRAM")
        own = agent.prep_xfer_dlist("NIXL_INIT_AGENT", own_blocks, "DRAM")

        def move(ids: Any) -> None:
            handle = agent.make_prepped_xfer("READ" if gets else "WRITE", own, ids, theirs, ids)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            agent.release_xfer_handle(handle)

        return move


class Mooncake(Side):
    package = "mooncake-transfer-engine-non-cuda"

    def start(self) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self.engine.register_memory(self.pool.ctypes.data, self.pool.nbytes)

    def offer(self, line: Connection) -> None:
        self.start()
        line.send((f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.ctypes.data))

    def reach(self, line: Connection, gets: bool) -> Move:
        self.start()
        owner, theirs = line.recv()
        call = getattr(self.engine, f"batch_transfer_sync_{'read' if gets else 'write'}")

        def move(ids: Any) -> None:
            offsets = ids.astype(numpy.int64) * self.block_bytes
            own = (offsets + self.pool.ctypes.data).tolist()
            call(owner, own, (offsets + theirs).tolist(), [self.block_bytes] * len(ids))

        return move


def measure(make: Callable[[int, int], Side], case: Case) -> Outcome:
    count, gets = len(case.lengths), case.test == "get"
    ids = 2 * numpy.random.default_rng(1).permutation(count).astype(numpy.int32)

    def make_side(is_source: bool) -> Side:
        side = make(2 * count, case.lengths[0])
        side.pool[:] = numpy.arange(1, 2 * count + 1)[:, None] if is_source else 0
        return side

    def is_intact(side: Side) -> bool:
        return bool((side.pool[ids] == ids[:, None] + 1).all())

    def own(line: Connection) -> None:
        side = make_side(gets)
        side.offer(line)
        line.recv()
        line.send(is_intact(side))

    with forked(own) as line:
        side = make_side(not gets)
        move = side.reach(line, gets)
        outcome = repeat(lambda calls: [move(ids) for _ in range(calls)], case.seconds)
        line.send("check")
        if not (line.recv() and is_intact(side)):
            return {"error": "wrong bytes arrived"}
    return outcome | {"version": side.version()}


SIDES: dict[str, Callable[[int, int], Side]] = {
    "tensorwire-allocated": partial(Tensorwire, allocated=True),
    "tensorwire-registered": partial(Tensorwire, allocated=False),
    "nixl": Nixl,
    "mooncake": Mooncake,
}

if __name__ == "__main__":
    main({name: partial(measure, side) for name, side in SIDES.items()}, __doc__)

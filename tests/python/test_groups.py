import asyncio
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorwire
from support import PATIENCE, run_script


def on_ranks(size, body, **options):
    """Gives what `body(group)` does at each rank. The contexts last until all have finished."""
    store = {}
    contexts = [tensorwire.Context(name=f"r{rank}") for rank in range(size)]

    def run(rank):
        settings = {"store": store, "timeout": PATIENCE} | options
        groups[rank] = tensorwire.Group(contexts[rank], rank=rank, size=size, **settings)
        return body(groups[rank])

    groups = {}
    try:
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(run, range(size)))
    finally:
        for context in contexts:
            context.close()


def test_every_collective():
    def body(group):
        rank = group.rank
        values = np.full(5, rank + 1.0)
        tied = {"a": values, "b": values, "c": np.array([rank], dtype=np.int16)}
        group.all_reduce(tied)
        assert (tied["b"].tolist(), tied["c"].tolist()) == ([6.0] * 5, [3])
        group.reduce(values, "Mean", root=1)
        values += rank
        group.broadcast([values], root=2)
        assert values.tolist() == [8.0] * 5

        own = np.arange(6, dtype=np.int32).reshape(3, 2) + 10 * rank
        gathered = group.all_gather(own[:, 0])
        assert [np.asarray(one).tolist() for one in gathered] == [
            [0, 2, 4],
            [10, 12, 14],
            [20, 22, 24],
        ]
        assert (group.gather(own, root=1) is None) == (rank != 1)
        row = np.empty(2, dtype=np.int32)
        group.reduce_scatter(own, row, "max")
        assert row.tolist() == [20 + 2 * rank, 21 + 2 * rank]
        group.scatter(list(own), row, root=1)
        assert row.tolist() == [10 + 2 * rank, 11 + 2 * rank]
        swapped = np.empty_like(own)
        group.all_to_all(own, swapped)
        assert swapped[:, 0].tolist() == [2 * rank, 10 + 2 * rank, 20 + 2 * rank]
        uneven = [bytearray(other) for other in range(3)]
        group.all_gather(b"xy"[:rank], uneven)
        assert uneven == [b"", b"x", b"xy"]

        group.send(own, (rank + 1) % 3, tag=4)
        assert group.recv(swapped, tag=4) == (rank - 1) % 3
        group.barrier()

    on_ranks(3, body)


def test_calls_overlap_and_go_on_though_their_work_is_dropped():
    def body(group):
        dropped = np.ones(1 << 20, dtype=np.float32)
        group.all_reduce(np.ones(1 << 20), async_op=True)
        group.all_reduce(dropped, async_op=True)
        gc.collect()

        async def gather():
            return await group.all_gather(np.array([group.rank]), async_op=True)

        assert [np.asarray(one)[0] for one in asyncio.run(gather())] == [0, 1]
        assert dropped.min() == 2
        work = group.recv(bytearray(1), 1 - group.rank, async_op=True)
        with pytest.raises(tensorwire.TimedOutError, match="wait"):
            work.wait(0.01)
        work.cancel()
        with pytest.raises(tensorwire.CancelledError):
            work.wait()

    on_ranks(2, body)


def test_a_disagreement_is_named_and_shrink_makes_a_new_group():
    def body(group):
        with pytest.raises(ValueError, match=r"rank 0 \(r0\) called .*float32.* rank 1 .*int32"):
            group.all_reduce(np.zeros(4, dtype=[np.float32, np.int32][group.rank]))
        assert isinstance(group.error, tensorwire.InvalidArgumentError)
        group = group.shrink()
        part = group.subgroup([1, 0])
        assert (part.rank, part.original_ranks, part.error) == (1 - group.rank, [1, 0], None)
        part.barrier()
        assert any(path.name == "shm" and path.active for path in part.paths(1 - part.rank))

    on_ranks(2, body)


def test_ranks_whose_containers_differ_disagree():
    for first, second in (("ab", "ba"), ("ab", "a")):

        def body(group, names=(first, second)):
            with pytest.raises(tensorwire.InvalidArgumentError, match=r"disagree.*tag"):
                group.all_reduce({name: np.ones(1) for name in names[group.rank]})

        on_ranks(2, body)


def test_a_list_that_is_refused_starts_nothing():
    def body(group):
        values = np.ones(4)
        with pytest.raises(tensorwire.InvalidArgumentError, match="complex64"):
            group.all_reduce([values, np.ones(1, np.complex64)], "max")
        with pytest.raises(tensorwire.InvalidArgumentError, match="overlap in part"):
            group.all_reduce([values, values[:2]])
        group.barrier()
        assert values.tolist() == [1.0] * 4

    on_ranks(2, body)


def test_threads_share_a_group_though_freeing_a_tensor_lets_others_in():
    class Slow(np.ndarray):
        def __del__(self):
            time.sleep(0)

    def body(group):
        def exchange(tag):
            for _ in range(200):
                if group.rank == 0:
                    group.send(np.ones(1).view(Slow), 1, tag, async_op=True)
                else:
                    group.recv(np.ones(1), 0, tag)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(exchange, range(4)))
        last = np.ones(1)
        freed = weakref.ref(last)
        group.all_reduce(last)
        del last
        assert freed() is None

    on_ranks(2, body)


def test_mistakes_say_what_is_wrong():
    def body(group):
        values = np.zeros(3, dtype=np.float32)
        for call, text in (
            (lambda: group.all_reduce(values, "summ"), "choose from sum"),
            (lambda: group.all_reduce(values, "xor"), "float32 cannot be reduced by bit_xor"),
            (lambda: group.all_reduce(b"abc"), "read-only"),
            (lambda: group.broadcast(values, root=5), "no rank 5"),
            (lambda: group.all_to_all(values, values.copy()), "cut evenly"),
            (lambda: group.all_gather(values, np.zeros(6, dtype=np.int32)), "one dtype"),
        ):
            with pytest.raises(tensorwire.InvalidArgumentError, match=text):
                call()
        group.barrier()

    on_ranks(2, body)
    with tensorwire.Context() as context:
        with pytest.raises(TypeError, match="store"):
            tensorwire.Group(context, rank=0, size=1, store=3)
        with pytest.raises(tensorwire.UnauthenticatedError, match="TENSORWIRE_SECRET"):
            tensorwire.Group(context, rank=1, size=2, rendezvous=("192.0.2.1", 7400))

        class Broken(dict):
            def get(self, key):
                raise OSError("no store")

        with pytest.raises(OSError, match="no store"):
            tensorwire.Group(context, rank="1", size="2", store=Broken())


def test_ranks_meet_at_an_address_or_through_pytorchs_store(tmp_path):
    def body(group):
        group.barrier()
        return repr(group)

    assert on_ranks(2, body, store=None, rendezvous=tmp_path / "meet")[1].endswith("rank 1 of 2>")
    torch = pytest.importorskip("torch")

    def sum_halves(group):
        values = torch.full((3,), 1.5 + group.rank, dtype=torch.bfloat16)
        group.all_reduce(values, torch.distributed.ReduceOp.SUM)
        return values.tolist()

    assert on_ranks(2, sum_halves, store=torch.distributed.HashStore()) == [[4.0] * 3] * 2


def test_ctrl_c_ends_a_join_and_a_collective():
    said = run_script("""
        # A shell's background jobs start with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupted(call):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                call()
            except KeyboardInterrupt:
                print("interrupted")

        def join(rank, store):
            return tensorwire.Group(tensorwire.Context(), rank=rank, size=2, store=store)

        interrupted(lambda: join(0, {}))
        store, others = {}, []
        other = threading.Thread(target=lambda: others.append(join(1, store)))
        other.start()
        group = join(0, store)
        other.join()
        interrupted(group.barrier)
        wait_until(lambda: others[0].error)
        print(others[0].error.code)
    """)
    assert said.split() == ["interrupted", "interrupted", "cancelled"]


def test_nodes_share_one_pipe_and_dial_again():
    with tensorwire.Context() as context:
        first, second = (tensorwire.Node(context, name=name) for name in ("first", "second"))
        first.add_peer("second", second.address)
        pipe = first.pipe("second", timeout=PATIENCE)
        assert first.pipe("second") is pipe
        pipe.send(b"hello")
        assert bytes(second.pipe("first").recv(timeout=PATIENCE).tensors[0]) == b"hello"
        assert second.peers() == ["first"]
        pipe.abort()
        assert not asyncio.run(first.pipe_async("second", timeout=PATIENCE)).closed
        with pytest.raises(tensorwire.TimedOutError, match="third"):
            first.pipe("third", timeout=0.01)
        first.close()
        with pytest.raises(tensorwire.ClosedError):
            first.pipe("second")


def test_a_tree_is_broadcast_to_ranks_that_have_nothing_or_their_own():
    def body(group):
        weight = np.arange(6.0).reshape(2, 3)
        if group.rank == 0:
            return group.broadcast({"w": weight, "tied": weight, "step": 7})
        own = {"w": np.zeros((3, 2)).T, "tied": np.zeros((2, 3))} if group.rank == 1 else None
        tree = group.broadcast(own, framework="numpy")
        assert np.shares_memory(tree["w"], tree["tied"]) == (own is None)
        assert all(np.array_equal(tensor, weight) for tensor in (own or {}).values())
        return tree

    assert len(set(map(repr, on_ranks(3, body)))) == 1

    def mismatched(group):
        with pytest.raises(tensorwire.Error, match=r"no buffer .*/w"):
            group.broadcast({"wx"[group.rank]: np.ones(1)})

    on_ranks(2, mismatched)

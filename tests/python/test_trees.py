import asyncio
import collections
import json
import math
import random

import numpy as np
import pytest
import tensorwire
from support import LARGE, PATIENCE, connected, cross
from tensorwire import _tree

PLAIN = [None, True, -(2**70), 1.5, math.inf, "", "é\udcff", b"\x00\xff"]


def random_tree(rng, depth=0):
    kind = (
        rng.randrange(2 if depth > 3 else 2 * (depth == 0), 5) if depth <= 3 else rng.randrange(2)
    )
    if kind < 2:
        return np.arange(rng.randrange(4), dtype=np.int16) if kind else rng.choice(PLAIN)
    children = [random_tree(rng, depth + 1) for _ in range(rng.randrange(4))]
    if kind == 4:
        return dict(zip(rng.sample(["a", "a/b", "~", "1", 1, None], 4), children, strict=False))
    return children if kind == 2 else tuple(children)


def test_trees_come_back_the_same(pair):
    rng = random.Random(1)
    for _ in range(300):
        tree = {"step": 1, "rest": random_tree(rng)}
        pair[0].send(tree, b"mine")
        message = pair[1].recv(timeout=PATIENCE)
        assert (repr(message.tree("numpy")), message.metadata) == (repr(tree), b"mine")


def test_a_flat_message_has_only_its_own_tensors(pair):
    values = np.ones(2)
    assert list(cross(pair, {"a": values, "b": values}).tree()) == ["a", "b"]
    assert len(cross(pair, iter([values, values])).tree()) == 2
    pair[0].send({"model": {"w": values}, "step": 7})
    assert [tensor.name for tensor in pair[1].peek().tensors] == ["/model/w"]


def test_into_is_matched_by_path_and_may_be_strided_or_have_more(pair):
    tree = {"state": {0: {"mean": np.arange(6.0).reshape(2, 3)}}, "step": 7}
    target, other = np.zeros((3, 2)).T, np.zeros(1)
    message = cross(pair, tree, {"state": {0: {"mean": target}, 1: other}, "step": 0})
    assert (target.tolist(), message.tree()["step"]) == ([[0, 1, 2], [3, 4, 5]], 7)
    assert cross(pair, tree, message.as_dict()).tensors[0].shape == (2, 3)
    pair[0].send(tree)
    with pytest.raises(ValueError, match=r"no buffer .*/state/0/mean"):
        pair[1].recv({"state": {}})
    with pytest.raises(ValueError, match=r"/state/0/mean.* float64\[2, 3\]"):
        pair[1].recv({"state": {0: {"mean": other}}})
    with pytest.raises(ValueError, match=r"/state/0/mean.*broadcast"):
        pair[1].recv(
            {"state": {0: {"mean": np.lib.stride_tricks.as_strided(other, (2, 3), (0, 0))}}}
        )


@pytest.mark.parametrize("transports", ["auto", "tcp"])
@pytest.mark.parametrize("size", [8, LARGE])
def test_ties_arrive_tied_and_every_buffer_is_filled(transports, size):
    weight = np.random.default_rng(1).integers(0, 255, size, dtype=np.uint8)
    tied = {"embedding": weight, "bias": np.ones(2), "head": weight.reshape(2, -1)}
    with connected(transports=transports) as pair:
        got = cross(pair, tied).tree("numpy")
        assert np.shares_memory(got["embedding"], got["head"])
        assert np.array_equal(got["head"], tied["head"])
        assert sum(pair[0].stats().bytes_sent.values()) < size + 100
        apart = {name: np.zeros_like(tensor) for name, tensor in tied.items()}
        cross(pair, tied, apart)
        assert all(np.array_equal(apart[name], tied[name]) for name in tied)
        assert pair[0].stats().fallbacks == 0


def test_refusals_name_the_path(pair):
    cycle = []
    cycle += [cycle] * 3
    for tree, text in (
        ({"a": [1, {"b": object()}]}, "/a/1/b.*object"),
        ({"a": {(1, 2): 3}}, "'/a'.*tuple"),
        ({"a": [2**5000]}, "/a/0"),
        ({"a": 1, "b": np.array(["text"])}, '"/b"'),
        ({"loop": cycle}, "64 levels.*/loop/0"),
        (["x" * (17 << 20)], "limit"),
    ):
        with pytest.raises((TypeError, tensorwire.InvalidArgumentError), match=text):
            pair[0].send(tree)
    with pytest.raises(ValueError, match="64 levels"):
        asyncio.run(pair[0].send_async(cycle))
    assert list(cross(pair, {_tree.STRUCTURE_NAME: b"mine"}).tree()) == [_tree.STRUCTURE_NAME]
    point = collections.namedtuple("Point", "x y")(1, math.nan)
    assert repr(cross(pair, [point]).tree()) == "[(1, nan)]"
    with pytest.raises(ValueError, match="jax"):
        cross(pair, [1]).tree("jax")


@pytest.mark.parametrize(
    "structure",
    [
        b"",
        b"\xff",
        b"[" * 100_000,
        b"[" * 70 + b"]" * 70,
        b"1" * 100_000,
        b'{"tensor":-1}',
        b'{"tensor":0}',
        b'{"dict":[[[],1]]}',
        b'{"dict":[[%d,1]]}' % 2**64,
        b'{"eval":"1"}',
        b"{}",
    ],
    ids=lambda structure: repr(structure[:20]),
)
def test_a_peers_bad_tree_is_an_error(pair, structure, monkeypatch):
    monkeypatch.setattr(_tree, "flatten", lambda *_: {_tree.STRUCTURE_NAME: structure})
    with pytest.raises(tensorwire.ProtocolError, match="malformed"):
        cross(pair, [1]).tree()


def test_the_parser_survives_any_change_of_a_good_tree():
    rng = random.Random(2)
    words = [
        json.dumps(one).encode()
        for one in ("dict", "tuple", "tensor", "bytes", "float", 0, None, [], {})
    ]
    outcomes = collections.Counter()
    for _ in range(5000):
        text = bytearray(_tree.flatten([1, random_tree(rng, 2)])[_tree.STRUCTURE_NAME])
        start = rng.randrange(len(text))
        text[start : start + rng.randrange(9)] = rng.choice([*words, rng.randbytes(1), b""])
        try:
            _tree.parse(bytes(text), [None] * 4)
            outcomes["parsed"] += 1
        except tensorwire.ProtocolError:
            outcomes["refused"] += 1
    assert min(outcomes["parsed"], outcomes["refused"]) > 100

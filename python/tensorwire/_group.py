"""Groups of ranks, and their collectives."""

from __future__ import annotations

import asyncio
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tensorwire import _arguments, _broadcast, _core, _tree
from tensorwire._arguments import Address, Timeout
from tensorwire._awaiting import Countdown
from tensorwire._context import Context
from tensorwire._errors import Error, InvalidArgumentError
from tensorwire._pipe import Path
from tensorwire._work import GroupWork

if TYPE_CHECKING:
    from tensorwire._core import _TensorLike, _Tensors, _Tree

# In the order of the library's, each with the other names that NumPy, MPI and PyTorch give it.
_OPS = (
    ("sum", "add"),
    ("product", "prod"),
    ("min",),
    ("max",),
    ("average", "avg", "mean"),
    ("bit_and", "band", "and"),
    ("bit_or", "bor", "or"),
    ("bit_xor", "bxor", "xor"),
)
_OP_NUMBERS = {name: number for number, names in enumerate(_OPS) for name in names}
_ANY_RANK = -1


def _op_number(op: object) -> int:
    number = _OP_NUMBERS.get(str(getattr(op, "name", op)).strip().lower())
    if number is None:
        known = ", ".join(names[0] for names in _OPS)
        raise InvalidArgumentError(f"there is no reduction {op!r}; choose from {known}")
    return number


def _integer(argument: str, given: Any, least: int = 0) -> int:
    """A rank may be given as the text of an environment variable."""
    if isinstance(given, str) and given.strip().isdecimal():
        given = int(given)
    if not hasattr(given, "__index__"):
        raise _arguments.wrong_type(argument, "an integer", given)
    number = operator.index(given)
    if not least <= number < 2**31:
        raise InvalidArgumentError(f"{argument} is {number}, which is out of range")
    return number


def _store_functions(
    store: Any,
) -> tuple[Callable[[str, str], object], Callable[[str], bytes | None]]:
    put = getattr(store, "set", None) or getattr(store, "__setitem__", None)
    if put is None or not hasattr(store, "get"):
        raise _arguments.wrong_type("store", "a torch.distributed.Store, or like a dict", store)

    def get(key: str) -> bytes | None:
        # PyTorch's `get` would wait for the key.
        if hasattr(store, "check") and not store.check([key]):
            return None
        try:
            value = store.get(key)
        except KeyError:
            return None
        return None if value is None else _arguments.text("a store's value", value)

    return put, get


class Group:
    """Ranks 0 to size - 1, and the collectives among them. Making one waits for every rank.

    Every rank must call the same collectives in the same order. One that fails, times out or is
    interrupted fails the group at every rank, and `shrink` then makes a new one. With
    `async_op=True`, a call returns a `Work` at once.

    Args:
        rendezvous: Rank 0's address. Beyond loopback, the context needs a secret.
        store: In its place, a `torch.distributed.Store`, or anything shared that is like a dict.
        listen: Where this rank listens. By default on loopback, unless some rank is elsewhere.
        name: What errors call this rank, beside its number. By default, the context's name.
        timeout: For joining, and for each call that is given none. None or 0 means never.
    """

    def __init__(
        self,
        context: Context,
        *,
        rank: int,
        size: int,
        rendezvous: Address | None = None,
        store: object = None,
        listen: Address | None = None,
        name: str | None = None,
        timeout: Timeout = timedelta(minutes=30),
    ) -> None:
        self._context = context
        self._native = _core.Group(
            context._native,
            _integer("rank", rank),
            _integer("size", size),
            b"" if rendezvous is None else _arguments.address(rendezvous),
            None if store is None else _store_functions(store),
            b"" if listen is None else _arguments.address(listen),
            _arguments.text("name", name),
            timeout,
        )

    @property
    def rank(self) -> int:
        """This one's."""
        return self._native.rank()

    @property
    def size(self) -> int:
        """How many ranks there are."""
        return self._native.size()

    @property
    def original_ranks(self) -> list[int]:
        """Each rank's number in the group that first met, before any `subgroup` or `shrink`."""
        return self._native.original_ranks()

    @property
    def error(self) -> Error | None:
        """Why the group has failed or ended, or None."""
        return self._native.error()

    def paths(self, rank: int) -> list[Path]:
        """Those of the pipe to a rank, once that has been needed."""
        return [Path(*fields) for fields in self._native.paths(_integer("rank", rank))]

    def barrier(self, *, async_op: bool = False, timeout: Timeout = None) -> Any:
        """Wait until every rank has called it."""
        return self._call("barrier", None, None, async_op, timeout)

    def broadcast(
        self,
        tensors: _Tree = None,
        root: int = 0,
        *,
        framework: object = None,
        device: object = None,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """Give every rank the root's tensor or tree, and return it.

        Another rank's `tensors` are filled, as by `Pipe.recv`. If the root gives a list or a dict,
        it may give None, and gets fresh ones of that `framework`, on `device`. With `async_op`,
        which all ranks must then give, a tree has only contiguous tensors, and is the same at each.
        """
        root = _integer("root", root)
        if async_op or not (
            tensors is None or isinstance(tensors, Mapping | list | tuple | Iterator | ValuesView)
        ):
            work = self._call("broadcast", None, tensors, async_op, timeout, rank=root)
            return work if async_op else tensors
        countdown = Countdown(timeout)

        def spread(part: _Tensors) -> None:
            self._call("broadcast", None, part, False, countdown.left(), rank=root)

        _tree.converter(framework)
        if root >= self.size:
            spread(b"")  # It is refused, in the library's words.
        send = _broadcast.prepare(tensors) if root == self.rank else None
        into = None if send else _core.destination(tensors, device)
        try:
            if send is not None:
                send(spread)
                return tensors
            message = _broadcast.receive(spread, into, self._context._max_message_bytes)
        except BaseException as error:
            self.abort(str(error))  # The others would wait for this rank's next step.
            raise
        return message.tree(framework)

    def reduce(
        self,
        tensors: _Tensors,
        op: object = "sum",
        root: int = 0,
        *,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """As `all_reduce`, but only the root's tensors change."""
        return self._call(
            "reduce",
            None,
            tensors,
            async_op,
            timeout,
            op=_op_number(op),
            rank=_integer("root", root),
        )

    def all_reduce(
        self,
        tensors: _Tensors,
        op: object = "sum",
        *,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """Reduce in place, by sum, product, min, max, average, bit_and, bit_or or bit_xor."""
        return self._call("all_reduce", None, tensors, async_op, timeout, op=_op_number(op))

    def reduce_scatter(
        self,
        tensors: _Tensors,
        into: _TensorLike,
        op: object = "sum",
        *,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """Reduce every rank's `tensors[r]` into rank r's `into`. One tensor is cut evenly."""
        return self._call("reduce_scatter", tensors, into, async_op, timeout, op=_op_number(op))

    def gather(
        self,
        tensor: _TensorLike,
        into: _Tensors | None = None,
        root: int = 0,
        *,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """As `all_gather`, but only at the root, and the tensors have one size."""
        root = _integer("root", root)
        into = into if root == self.rank else None
        return self._call("gather", tensor, into, async_op, timeout, rank=root)

    def all_gather(
        self,
        tensor: _TensorLike,
        into: _Tensors | None = None,
        *,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """Put rank r's tensor in every rank's `into[r]`. Without `into`, give a new list."""
        return self._call("all_gather", tensor, into, async_op, timeout)

    def scatter(
        self,
        tensors: _Tensors | None,
        into: _TensorLike,
        root: int = 0,
        *,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """Put the root's `tensors[r]` in rank r's `into`. One tensor is cut evenly."""
        root = _integer("root", root)
        tensors = tensors if root == self.rank else None
        return self._call("scatter", tensors, into, async_op, timeout, rank=root)

    def all_to_all(
        self, tensors: _Tensors, into: _Tensors, *, async_op: bool = False, timeout: Timeout = None
    ) -> Any:
        """Put rank s's `tensors[r]` in rank r's `into[s]`. One tensor is cut evenly."""
        return self._call("all_to_all", tensors, into, async_op, timeout)

    def send(
        self,
        tensor: _TensorLike,
        to: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """Send to one rank. A large tensor waits for its `recv`."""
        return self._call("send", tensor, None, async_op, timeout, rank=_integer("to", to), tag=tag)

    def recv(
        self,
        into: _TensorLike,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: Timeout = None,
    ) -> Any:
        """Receive from one rank, or by default from any, and give the sender."""
        rank = _ANY_RANK if source is None else _integer("source", source, _ANY_RANK)
        return self._call("recv", None, into, async_op, timeout, rank=rank, tag=tag)

    def subgroup(self, ranks: Iterable[int]) -> Group:
        """A new group of these ranks, in this order. Only they call it, and it does not wait."""
        return self._adopt(self._native.subgroup([_integer("a rank", rank) for rank in ranks]))

    def shrink(self, exclude: Iterable[int] = (), *, timeout: Timeout = None) -> Group:
        """A new group of the survivors, on which they all agree.

        It waits for every rank to call it that is alive, and that no caller excludes.
        """
        ranks = [_integer("a rank", rank) for rank in exclude]
        return self._adopt(self._native.shrink(ranks, timeout))

    def close(self, *, timeout: Timeout = None) -> None:
        """Cancel this rank's calls, deliver what they have sent, and leave."""
        self._native.close(timeout)

    def abort(self, reason: str = "") -> None:
        """Fail the group at every rank, with this reason."""
        self._native.abort(_arguments.text("reason", reason))

    def __enter__(self) -> Group:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(*(() if kind is None else (Error,))):
            self.close()

    async def __aenter__(self) -> Group:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)

    def __repr__(self) -> str:
        return f"<tensorwire.Group, rank {self.rank} of {self.size}>"

    def _adopt(self, native: _core.Group) -> Group:
        group = Group.__new__(Group)
        group._context, group._native = self._context, native
        return group

    def _call(
        self,
        kind: str,
        inputs: _Tensors | None,
        outputs: _Tensors | None,
        async_op: bool,
        timeout: Timeout,
        *,
        op: int = 0,
        rank: int = 0,
        tag: int = 0,
    ) -> Any:
        tag = tag and _integer("tag", tag, -(2**31))
        work = self._native.start(kind, inputs, outputs, op, rank, tag, timeout)
        if async_op:
            return GroupWork(work)
        work.finish()
        return work.result()

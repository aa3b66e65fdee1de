"""What a process's contexts share: the log's relay, unclaimed messages, and an orderly exit."""

import atexit
import os
import threading
import weakref
from typing import Protocol

from tensorwire import _core, _errors, _log


class _Closable(Protocol):
    def close(self) -> None: ...


class _Receiver(Protocol):
    def _has_unclaimed(self) -> bool: ...


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.relay: _log.Relay | None = None
        self.contexts: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self.unclaimed: weakref.WeakSet[_Receiver] = weakref.WeakSet()


_state = _State()


def log_mailbox() -> _core.Mailbox:
    with _state.lock:
        if _state.relay is None:
            _state.relay = _log.Relay()
        return _state.relay.mailbox


def close_at_exit(context: _Closable) -> None:
    with _state.lock:
        _state.contexts.add(context)


def note_unclaimed(receiver: _Receiver) -> None:
    """A call that was cut short has left it a message, or a peer, for the next call to claim."""
    with _state.lock:
        _state.unclaimed.add(receiver)


def with_unclaimed() -> list[_Receiver]:
    """Those that still have it."""
    if not _state.unclaimed:
        return []
    with _state.lock:
        _state.unclaimed = weakref.WeakSet(one for one in _state.unclaimed if one._has_unclaimed())
        return list(_state.unclaimed)


def _start_afresh() -> None:
    global _state
    _state = _State()


def _let_threads_end_quietly() -> None:
    report = threading.excepthook

    def report_others(failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, _errors.Error):
            report(failure)

    threading.excepthook = report_others


def _finish() -> None:
    with _state.lock:
        contexts, relay = list(_state.contexts), _state.relay
    # Threads that still wait are woken, since a later exit handler may need them or their locks.
    _errors.BY_CODE[_errors.CancelledError.code] = _errors.ClosedError
    _let_threads_end_quietly()
    for context in contexts:
        context.close()
    if relay is not None:
        relay.stop()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(_finish)

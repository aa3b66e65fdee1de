"""The one event loop on which calls go on while their callers compute."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from tensorwire._work import TaskWork


class _Background:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        # A loop holds its tasks only weakly.
        self.tasks: set[asyncio.Task[Any]] = set()


_background = _Background()


def start(coroutine: Coroutine[Any, Any, Any], then: Callable[[], None]) -> TaskWork:
    """Tasks start in the order of these calls. `then` is called before the work is done."""
    state = _background
    with state.lock:
        if state.loop is None:
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="tensorwire-work", daemon=True).start()
            state.loop = loop
    work = TaskWork(state.loop)

    def begin() -> None:
        task = asyncio.ensure_future(coroutine)
        state.tasks.add(task)
        task.add_done_callback(state.tasks.discard)
        task.add_done_callback(lambda _: then())
        work.follow(task)

    state.loop.call_soon_threadsafe(begin)
    return work


def _start_afresh() -> None:
    global _background
    _background = _Background()


os.register_at_fork(after_in_child=_start_afresh)

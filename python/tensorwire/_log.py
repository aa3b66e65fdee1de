"""Hands the library's log to `logging`, on a thread of its own."""

import logging
import os
import select
import threading

from tensorwire import _core
from tensorwire._errors import ResourceExhaustedError

# In the order of the library's levels.
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
_STOP = len(_LEVELS)

_logger = logging.getLogger("tensorwire")


def library_level() -> int | None:
    """The least level that the logger wants, unless the environment decides."""
    if os.environ.get("TENSORWIRE_LOG"):
        return None
    return sum(level < _logger.getEffectiveLevel() for level in _LEVELS)


class Relay:
    def __init__(self) -> None:
        self.mailbox = _core.Mailbox()
        self._thread = threading.Thread(target=self._run, name="tensorwire-log", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            raise ResourceExhaustedError(
                f"this process cannot start a thread for the log ({error}); raise `ulimit -u`"
            ) from None

    def stop(self) -> None:
        """Logs the lines that wait, and ends the thread."""
        self.mailbox.post(_STOP)
        self._thread.join()

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self.mailbox, select.POLLIN)
        while True:
            poller.poll()
            for level, line in self.mailbox.take():
                if level == _STOP:
                    return
                _logger.log(_LEVELS[level], "%s", line)

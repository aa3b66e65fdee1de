"""Hands the library's log to `logging`, on a thread of its own."""

import logging
import os
import select
import threading

from tensorwire import _core
from tensorwire._errors import InvalidArgumentError, ResourceExhaustedError

# In the order of the library's levels.
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
_STOP = len(_LEVELS)

_logger = logging.getLogger("tensorwire")


def library_level(given: int | str | None) -> int | None:
    """If none is given, the least that the logger wants, unless the environment decides."""
    if given is None and os.environ.get("TENSORWIRE_LOG"):
        return None
    least = _logger.getEffectiveLevel() if given is None else given
    if isinstance(least, str):
        name = least.strip().upper()
        least = logging.CRITICAL if name == "OFF" else logging.getLevelName(name)
    if not isinstance(least, int):
        raise InvalidArgumentError(
            f"log_level is {given!r}; give debug, info, warning, error or off"
        )
    return sum(level < least for level in _LEVELS)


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

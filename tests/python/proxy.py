"""Someone in the middle of every connection to one listener."""

import contextlib
import socket
import threading
from collections.abc import Callable

# Given a connection's number, whether the bytes go to the listener, how many went that way before
# them, and the bytes. Gives what to pass on, or None to end that direction.
Tamper = Callable[[int, bool, int, bytes], bytes | None]


class Proxy(contextlib.ExitStack):
    def __init__(self, target: str, tamper: Tamper = lambda *given: given[-1]) -> None:
        super().__init__()
        self._tamper = tamper
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._threads = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        # By connection, and whether it went to the listener.
        self.recorded: dict[tuple[int, bool], bytearray] = {}
        self._start(self._accept)
        self.callback(self._stop)

    def _start(self, body, *arguments):
        def quietly():
            with contextlib.suppress(OSError):
                body(*arguments)

        thread = threading.Thread(target=quietly)
        thread.start()
        self._threads.append(thread)

    def _accept(self):
        for number in range(100):
            near, _ = self._listener.accept()
            self._sockets.append(near)
            self._sockets.append(far := socket.create_connection(self._target))
            self._start(self._relay, number, True, near, far)
            self._start(self._relay, number, False, far, near)

    def _relay(self, number, inward, source, sink):
        seen = self.recorded[number, inward] = bytearray()
        try:
            while data := source.recv(1 << 16):
                passed = self._tamper(number, inward, len(seen), data)
                seen += data
                if passed is None:
                    break
                sink.sendall(passed)
        finally:
            sink.shutdown(socket.SHUT_WR)
        while source.recv(1 << 16):
            pass

    def _stop(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for one in self._sockets:
            one.close()

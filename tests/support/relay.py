"""A TCP relay to a server, which a test can freeze or cut as if the server had."""

import socket
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, listener, url):
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.is_flowing, self.is_down = threading.Event(), False
        self.is_flowing.set()
        self._listener, self._port, self._sockets = listener, urlsplit(url).port, []

    def cut(self):
        """Ends every connection, and each new one until `is_down` is cleared."""
        self.is_down = True
        while self._sockets:
            with self._sockets.pop() as each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.is_flowing.set()

    def accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if self.is_down:
                    near.close()
                    continue
                self._sockets += (
                    ends := [near, socket.create_connection(("127.0.0.1", self._port))]
                )
                for pair in ends, ends[::-1]:
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(2**16):
                self.is_flowing.wait()
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@contextmanager
def relaying(url):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = Relay(listener, url)
        threading.Thread(target=relay.accept, daemon=True).start()
        try:
            yield relay
        finally:
            relay.cut()
            listener.shutdown(socket.SHUT_RDWR)

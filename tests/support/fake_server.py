"""An OpenAI server whose answers a test dictates, for faults that a real one seldom shows."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def echo(body):
    return 200, {}, {"echo": body}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(lambda: (200, {}, {"data": [{"id": self.server.model}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(size := int(self.headers["Content-Length"])))
        self.server.paths.append(self.path)
        self.server.sizes.append(size)
        self.server.bodies.append(body)
        self._reply(lambda: self.server.answer(body))

    def _reply(self, answer):
        is_refused = (
            self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}"
        )
        status, headers, content = (401, {}, {"error": "no key"}) if is_refused else answer()
        with suppress(ConnectionError):
            self.send_response(status)
            for header in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(*header)
            self.end_headers()
            if isinstance(content, dict | str):
                self.wfile.write(json.dumps(content).encode())
            else:
                for event in content:
                    self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def fake_server(answer=echo, key=None):
    """`answer` maps a body to a status, headers, and either a body or events to stream."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.key, server.model = answer, key, "fake"
        server.bodies, server.paths, server.sizes = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

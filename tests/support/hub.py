"""Enough of the Hugging Face hub, on loopback, for its real client to download from."""

import json
import re
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "org/model"
TOKEN = "hf_granted"
HANG_UP = 0  # as a fault: the connection is closed with no reply

_ROUTE = re.compile(
    rf"(?:/api/models)?/{NAME}(?:/(?P<kind>revision|tree|resolve)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)


class Hub(ThreadingHTTPServer):
    """It has one repository, `NAME`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.is_gated = False
        self.faults = []  # statuses for the next calls about the repository
        self.calls = 0
        self.downloaded = set()

    def commit(self, files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server, _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        hub.calls += 1
        if route is None:
            return self._reply(401, error="RepoNotFound")
        commit = hub.main if route["revision"] in (None, "main") else route["revision"]
        if (files := hub.commits.get(commit)) is None:
            return self._reply(404, error="RevisionNotFound")
        if route["kind"] == "resolve":
            return self._send_file(route["file"], files, commit)
        if hub.faults:
            status = hub.faults.pop(0)
            return None if status == HANG_UP else self._reply(status)
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        about = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._reply(200, json.dumps(tree if route["kind"] == "tree" else about).encode())

    do_HEAD = do_GET

    def _send_file(self, name, files, commit):
        if self.server.is_gated and (token := self.headers["Authorization"]) != f"Bearer {TOKEN}":
            return self._reply(403 if token else 401, error="GatedRepo")
        if name not in files:
            return self._reply(404, error="EntryNotFound")
        if self.command == "GET":
            self.server.downloaded.add(name)
        headers = {
            "ETag": f'"{sha1(name.encode() + files[name]).hexdigest()}"',
            "X-Repo-Commit": commit,
        }
        return self._reply(200, files[name], headers=headers)

    def _reply(self, status, body=b"", error=None, headers=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        for name, value in ({"X-Error-Code": error} if error else headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

"""Runs `lockstep serve` as a user would."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path

import httpx
import openai
import psutil

LOCKSTEP = str(Path(sys.executable).with_name("lockstep"))


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log_path: Path
    key: str = "unused"
    grpc_address: str = ""

    @property
    def log(self):
        return self.log_path.read_text()

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)

    @cached_property
    def http(self):
        headers = {"authorization": f"Bearer {self.key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=300)

    @cached_property
    def model(self):
        return self.client.models.list().data[0].id

    def complete(self, prompt, stream=False, **fields):
        return self.client.completions.create(
            model=self.model, prompt=prompt, stream=stream, extra_body=fields
        )

    def chat(self, messages, stream=False, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.client.chat.completions.create(
            model=self.model, messages=messages, stream=stream, extra_body=fields
        )

    def text(self, prompt, **fields):
        return self.complete(prompt, **fields).choices[0].text

    def pieces(self, prompt, **fields):
        return [chunk.choices[0].text for chunk in self.complete(prompt, stream=True, **fields)]

    def answers(self, path):
        with suppress(httpx.TransportError):
            return self.http.get(path).is_success
        return False

    def ray_logs(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        (raylet,) = [process for process in family if process.name() == "raylet"]
        folder = next(word for word in raylet.cmdline() if word.startswith("--log_dir="))
        return [path for path in Path(folder.partition("=")[2]).rglob("*") if path.is_file()]

    def curl(self, path, body, *options):
        """`curl -d`, which labels the JSON as a form."""
        command = ["curl", "-sS", "--noproxy", "*", *options, self.url + path, "-d", body]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def replicas(self):
        replicas = self.http.get("/cluster").json()["replicas"]
        return [replica for replica in replicas if replica["state"] == "ready"]

    def gauge(self, name):
        return sum(replica[name] for replica in self.replicas())

    def is_idle(self):
        return not any(map(self.gauge, ["running", "waiting", "kv_cache_tokens_held"]))


def wait_until(condition, seconds=120):
    """Asks less often as the wait grows, since asking takes the cores from what is awaited."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        assert waited < seconds, "the condition never came to hold"
        time.sleep(min(0.05 + waited / 20, 0.5, seconds - waited))


@contextmanager
def hanging_request(server, **body):
    """Sends a completion request, reads none of the answer, and hangs up on leaving."""
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        yield


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def launching(model, *flags, under=(), program=LOCKSTEP):
    port, grpc_port = free_port(), free_port()
    command = [*under, program, "serve", str(model), "--port", str(port), *map(str, flags)]
    command += [] if str(model).startswith("--config") else ["--device", "cpu"]
    command += ["--grpc-port", str(grpc_port)]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            url, grpc_address = f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
            yield Server(process, url, Path(log.name), grpc_address=grpc_address)
        except Exception as failure:
            failure.add_note(f"The end of the server's log:\n{Path(log.name).read_text()[-6000:]}")
            raise
        finally:
            if process.poll() is None:
                interrupt(process)
            process.wait(60)


@contextmanager
def serving(model, *flags, under=(), program=LOCKSTEP):
    with launching(model, *flags, under=under, program=program) as server:
        wait_until(lambda: "Serving " in server.log or server.process.poll() is not None, 400)
        assert server.process.poll() is None, server.log
        yield server


def interrupt(process):
    """As a terminal does on Ctrl-C: to the whole process group."""
    os.killpg(process.pid, signal.SIGINT)

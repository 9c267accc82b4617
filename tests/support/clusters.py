"""Ray for tests: several nodes on loopback, started as an operator would, or a server's own."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from support.hosts import FRUGAL_RAY
from support.servers import LOCKSTEP, Server, free_port, is_gone, wait_until

_INVENTORY = """
import json, ray, sys
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
for question in sys.stdin:
    groups = ray.util.placement_group_table().values()
    print(json.dumps({
        "slots": ray.cluster_resources().get("lockstep_rank", 0),
        "free_slots": ray.available_resources().get("lockstep_rank", 0),
        "placement_groups": sum(group["state"] != "REMOVED" for group in groups),
    }), flush=True)
"""

# Imports are most of what a command costs, so a script runs in a fork of a process that has them.
_FORK_SERVER = """
import os, socket, sys
import ray
from ray import serve
from lockstep.cli.main import main
import lockstep.deployments.application, lockstep.deployments.serve.rollout

listener = socket.socket(fileno=int(sys.argv[1]))
while True:
    caller, _ = listener.accept()
    if not os.fork():
        break
    caller.close()
if child := os.fork():
    caller.sendall(b"\\0%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    caller.shutdown(socket.SHUT_WR)
    os._exit(0)
os.dup2(caller.fileno(), 1), os.dup2(caller.fileno(), 2)
sys.stdout, sys.stderr = (open(number, "w", 1, closefd=False) for number in (1, 2))
exec(caller.makefile().read())
"""


class Cluster:
    """Nodes that share this machine, and the commands that act on them. The head holds no rank."""

    def __init__(self, folder):
        self.address = f"127.0.0.2:{free_port()}"
        self.port = free_port()
        self.workers = []
        self._folder = Path(folder)
        self._log = (self._folder / "log").open("a")
        self._nodes = []
        self._clerk = None
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")  # asks no metadata service
        self._environment = os.environ | FRUGAL_RAY
        self._environment |= {
            "HOME": folder,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}",
            "RAY_worker_niceness": "0",
            "RAY_health_check_period_ms": "1000",
        }
        with socket.create_server(str(self._folder / "forks"), family=socket.AF_UNIX) as listener:
            self._fork_server = subprocess.Popen(
                [sys.executable, "-P", "-c", _FORK_SERVER, str(listener.fileno())],
                env=self._environment,
                pass_fds=[listener.fileno()],
            )

    @property
    def server(self):
        return Server(self._nodes[0], f"http://127.0.0.1:{self.port}", self._folder / "log")

    def start_head(self):
        port = self.address.partition(":")[2]
        self._start("--head", f"--port={port}", "--include-dashboard=false")

    def add_worker(self, slots):
        resources = json.dumps({"lockstep_rank": slots})
        self.workers.append(self._start(f"--address={self.address}", f"--resources={resources}"))

    def kill_worker(self, worker):
        self.workers.remove(worker)
        _kill_family(worker)

    def processes(self, title, nodes=None):
        def has_title(process):
            with suppress(psutil.Error):
                return title in " ".join(process.cmdline())

        alive = [node for node in nodes or self._nodes if node.poll() is None]
        families = (psutil.Process(node.pid).children(recursive=True) for node in alive)
        return [process for family in families for process in filter(has_title, family)]

    def write_config(self, *models, **settings):
        path = self._folder / f"{secrets.token_hex(4)}.yaml"
        path.write_text(yaml.dump({"port": self.port, "models": list(models), **settings}))
        return path

    def try_to_deploy(self, *models, **settings):
        config = self.write_config(*models, **settings)
        return self.lockstep("serve", "--config", config, "--address", self.address)

    def deploy(self, *models, **settings):
        result = self.try_to_deploy(*models, **settings)
        assert result.returncode == 0, result.stderr
        return self.server

    def inventory(self):
        """One driver answers every call, since joining Ray takes seconds."""
        self._clerk = self._clerk or subprocess.Popen(
            [sys.executable, "-c", _INVENTORY, self.address],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(file=self._clerk.stdin, flush=True)
        answer = next((line for line in self._clerk.stdout if line.startswith("{")), None)
        assert answer, f"the driver exited with {self._clerk.wait()}: see the captured stderr"
        return json.loads(answer)

    def logs(self, pattern):
        while True:
            with suppress(FileNotFoundError):  # Ray moves a dead worker's, at any moment
                files = self._folder.glob(f"ray/session_latest/logs/**/{pattern}")
                return "".join(file.read_text() for file in files)

    def run(self, *command):
        return subprocess.run(
            list(map(str, command)), env=self._environment, capture_output=True, text=True
        )

    def lockstep(self, *arguments):
        return self._python(f"main({list(map(str, arguments))})")

    def drive(self, script):
        """Runs it as a driver that has joined the cluster, with `ray` and `serve` imported."""
        result = self._python(f"ray.init({self.address!r})\n{script}")
        assert result.returncode == 0, result.stderr

    def _python(self, script):
        """Its two streams come mixed, as either."""
        with socket.socket(socket.AF_UNIX) as fork:
            fork.connect(str(self._folder / "forks"))
            fork.sendall(script.encode())
            fork.shutdown(socket.SHUT_WR)
            output, _, status = fork.makefile().read().rpartition("\0")
        return subprocess.CompletedProcess(script, int(status), output, output)

    def stop(self):
        if self._clerk:
            self._clerk.kill()
            self._clerk.communicate()
        for node in self._fork_server, *reversed(self._nodes):
            _kill_family(node)
        self._log.close()

    def _start(self, *flags):
        command = [str(Path(LOCKSTEP).with_name("ray")), "start", "--block", *flags]
        command += ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={100 * 2**20}"]
        command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--node-ip-address=127.0.0.{len(self._nodes) + 2}"]
        environment = self._environment | {"RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(free_port())}
        node = subprocess.Popen(command, env=environment, stdout=self._log, stderr=self._log)
        self._nodes.append(node)

        def has_started():
            assert node.poll() is None, self.server.log[-2000:]
            return self.server.log.count("Ray runtime started") == len(self._nodes)

        wait_until(has_started, 300)
        return node


def _kill_family(node):
    if node.poll() is None:
        for process in [*psutil.Process(node.pid).children(recursive=True), node]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()


@contextmanager
def ray_cluster(*slots_by_worker):
    with ExitStack() as stack:
        cluster = Cluster(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        stack.callback(cluster.stop)
        cluster.start_head()
        for slots in slots_by_worker:
            cluster.add_worker(slots)
        yield cluster


# What follows is for a `lockstep serve` that has a Ray of its own.


def descendants(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [each for each in family if not is_gone(each)]


def find(server, title):
    (process,) = [each for each in descendants(server) if title in each.name() + each.cmdline()[0]]
    return process


@contextmanager
def stopping_cleanly(server, status=0):
    """By the end of the block it is stopping, and it leaves no process and no folder."""
    family, home = descendants(server), Path(find(server, "gcs_server").environ()["HOME"])
    yield
    assert server.process.wait(60) == status
    wait_until(lambda: all(map(is_gone, family)) and not home.exists(), seconds=2)
    assert "Traceback" not in server.log

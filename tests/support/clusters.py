"""A Ray cluster of several nodes on loopback, started as an operator would start one."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import yaml

from support.servers import LOCKSTEP, Server, free_port, wait_until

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


class Cluster:
    """The head has no room for a rank."""

    def __init__(self, folder):
        self.address = f"127.0.0.2:{free_port()}"
        self.port = free_port()
        self.workers = []
        self._folder = Path(folder)
        self._log = (self._folder / "log").open("a")
        self._nodes = []
        self._clerk = None
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")  # asks no metadata service
        self._environment = os.environ | {
            "HOME": folder,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}",
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
            "RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0",  # one proxy must reach all gateways
            "RAY_health_check_period_ms": "1000",
        }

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
        path = self._folder / "config.yaml"
        path.write_text(yaml.dump({"port": self.port, "models": list(models), **settings}))
        return path

    def try_to_deploy(self, *models, **settings):
        config = self.write_config(*models, **settings)
        return self.run(LOCKSTEP, "serve", "--config", config, "--address", self.address)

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
        files = self._folder.glob(f"ray/session_latest/logs/{pattern}")
        return "".join(file.read_text() for file in files)

    def run(self, *command):
        return subprocess.run(
            list(map(str, command)), env=self._environment, capture_output=True, text=True
        )

    def stop(self):
        if self._clerk:
            self._clerk.kill()
            self._clerk.communicate()
        for node in reversed(self._nodes):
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

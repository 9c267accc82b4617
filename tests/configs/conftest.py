import os
import subprocess
from pathlib import Path

import pytest
import yaml

from support.hosts import FRUGAL_RAY, NO_REPORTS, network, require
from support.installs import OFFLINE_PIP, ROOT, Environment
from support.servers import LOCKSTEP, Server

KEY = "a-key-for-the-tests"


class Machines:
    """Two machines with sshd and no Lockstep. Each has room for one rank."""

    def __init__(self, folder, add_host):
        self.folder = folder
        self.file = folder / "launch.yaml"
        self.is_up = False
        self.key = folder / "id"
        subprocess.run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", self.key], check=True)
        self.hosts = [add_host(name, is_named_as_loopback=True) for name in ("head", "worker")]
        one_rank = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
        for host in self.hosts:
            Environment(host.home / ".lockstep" / "env")
            variables = (OFFLINE_PIP | NO_REPORTS | FRUGAL_RAY | one_rank).items()
            exports = (f"export {name}='{value}'\n" for name, value in variables)
            (host.home / ".bashrc").write_text("".join(exports))
            host.start_sshd(self.key)
        self.gateways = [self.server_at(f"http://{host.address}:8000") for host in self.hosts]

    def server_at(self, url):
        return Server(None, url, self.folder / "log", KEY)

    def write_launch_file(self, *flags):
        head, worker = self.hosts
        cluster = yaml.safe_load((ROOT / "configs/ray/ssh.yaml").read_text())
        cluster["provider"] |= {"head_ip": head.address, "worker_ips": [worker.address]}
        cluster["auth"] = {"ssh_user": "root", "ssh_private_key": str(self.key)}
        (self.folder / "machines.yaml").write_text(yaml.dump(cluster))
        command = [LOCKSTEP, "launch-config", "--cluster", self.folder / "machines.yaml", *flags]
        self.file.write_bytes(subprocess.check_output([*map(str, command), "--api-key", KEY]))

    def ray(self, verb):
        private = dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], str(self.folder))
        with (self.folder / "log").open("w") as log:
            result = subprocess.run(
                [Path(LOCKSTEP).with_name("ray"), verb, "--yes", self.file],
                env=os.environ | private | NO_REPORTS | {"RAY_USAGE_STATS_ENABLED": "0"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.output = (self.folder / "log").read_text()
        assert result.returncode == 0, self.output
        self.is_up = verb == "up"


@pytest.fixture(scope="session")
def machines(tmp_path_factory, request):
    require("sshd", "ssh", "rsync")
    folder = tmp_path_factory.mktemp("machines")
    (folder / "it's mine.jinja").write_text("{{ messages[0].content }}, shipped")
    with network(folder) as add_host:
        machines = Machines(folder, add_host)
        machines.write_launch_file(
            request.getfixturevalue("tiny_model"),
            *("--package", request.getfixturevalue("wheel"), "--timeout", 400),
            *("--tp", 2, "--gateways", 2, "--host", "0.0.0.0", "--watchdog-timeout", 300),
            *("--chat-template", folder / "it's mine.jinja"),
            *("--served-model-name", 'it\'s $(a) "name": `b` !c %s'),
        )
        yield machines


@pytest.fixture
def launched(machines):
    if not machines.is_up:
        machines.ray("up")
    return machines

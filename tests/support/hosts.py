"""Machines on a network of their own, made of namespaces.

Each has its own processes and /tmp, so a `ray stop` on it sees no other Ray, and it has no route
but to its neighbours and to us.
"""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

from support.servers import free_port, is_gone, wait_until

# Ray would otherwise address its one report, which says that reports are off, to its makers.
NO_REPORTS = {"RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}"}

# Spare workers and bookkeeping that no test reads would take most of a core in a few nodes.
FRUGAL_RAY = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "250",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
}

_BOOT = """
folder=$1 name=$2 shared_memory=$3; shift 3
hostname $name
for seen; do mkdir $folder$seen; mount --bind $seen $folder$seen; done
mount --bind $folder/hosts /etc/hosts
mount --bind $folder/passwd /etc/passwd
mount -t tmpfs -o size=$shared_memory shm /dev/shm
mount -t tmpfs run /run
mount --rbind $folder/tmp /tmp
echo booted
read  # until the tests end, however they do
"""

_networks = count(1)


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def require_own_network():
    interfaces = [name for _, name in socket.if_nameindex() if not name.startswith("test")]
    if os.geteuid() != 0 or interfaces != ["lo"]:
        pytest.skip("needs root, and a network namespace of its own: run it with .ci/offline")


class Host:
    def __init__(self, folder, address, init):
        self.folder, self.address, self.home = folder, address, folder / "home"
        self._init = init

    def run(self, *command):
        result = subprocess.run(self._entering(command), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def start(self, script, environment):
        inherited = dict(os.environ)
        inherited.pop("GLOO_SOCKET_IFNAME", None)  # it names an interface of the outer machine
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(
                self._entering(["bash", "-c", script]),
                env=inherited | NO_REPORTS | {"HOME": str(self.home)} | environment,
                stdout=log,
                stderr=log,
            )

    def processes(self, title=""):
        def is_match(process):
            with suppress(psutil.Error, OSError):
                is_ours = _namespace(process) == _namespace(self._init)
                return is_ours and process.cmdline() and title in " ".join(process.cmdline())

        return list(filter(is_match, psutil.process_iter()))

    def start_sshd(self, key):
        settings = {
            "HostKey": key,
            "AuthorizedKeysFile": f"{key}.pub",
            "StrictModes": "no",
            "PasswordAuthentication": "no",
            "PidFile": "none",
        }
        options = [f"-o{name}={value}" for name, value in settings.items()]
        self.run("mkdir", "/run/sshd")
        self.run(shutil.which("sshd"), "-f/dev/null", *options)

    def _entering(self, command):
        spaces = ["--net", "--pid", "--mount", "--uts", "--ipc"]
        return ["nsenter", f"--target={self._init.pid}", *spaces, *map(str, command)]


@contextmanager
def network(folder):
    """Yields a function that adds a host."""
    require("ip", "unshare", "nsenter")
    require_own_network()
    number, hosts = next(_networks), count(2)
    bridge = f"test{number}"

    def add_host(name, shared_memory="64m", is_named_as_loopback=False):
        index = next(hosts)
        address = f"10.77.{number}.{index}"
        named = "127.0.1.1" if is_named_as_loopback else address
        init = stack.enter_context(_booted(folder / name, named, shared_memory))
        host = Host(folder / name, address, init)
        _ip(f"link add {bridge}-{index} type veth peer name eth0 netns {init.pid}")
        # A dead host's namespace lasts for minutes, and its link's address would sway a later Ray.
        # Unchecked, unlike `_ip`: the link may have gone with the namespace after all.
        stack.callback(subprocess.run, ["ip", "link", "delete", f"{bridge}-{index}"])
        _ip(f"link set {bridge}-{index} master {bridge} up")
        for step in "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up":
            host.run("ip", *step.split())
        return host

    with ExitStack() as stack:
        _ip(f"link add {bridge} type bridge")
        stack.callback(_ip, f"link delete {bridge}")
        _ip(f"link set {bridge} address 02:00:00:00:00:{number:02x} up")
        _ip(f"address add 10.77.{number}.1/24 dev {bridge}")
        yield add_host


@contextmanager
def _booted(folder, named_address, shared_memory):
    for name in "home", "tmp":
        (folder / name).mkdir(parents=True)
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{named_address} {folder.name}\n")
    (folder / "passwd").write_text(
        f"root:*:0:0::{folder}/home:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n"
    )
    needed = (Path(path).resolve() for path in [folder, sys.prefix, *sys.path] if path)
    seen = {Path(*path.parts[:3]) for path in needed if Path("/tmp") in path.parents}
    command = ["unshare", "--net", "--pid", "--mount", "--uts", "--ipc", "--mount-proc"]
    command += ["--kill-child", "bash", "-ec", _BOOT, "init", folder, folder.name, shared_memory]
    command += filter(Path.is_dir, seen)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as outside:
        try:
            assert outside.stdout.readline() == b"booted\n"
            (init,) = psutil.Process(outside.pid).children()
            yield init
        finally:
            outside.kill()
    wait_until(lambda: is_gone(init))


def _namespace(process):
    return Path(f"/proc/{process.pid}/ns/pid").readlink()


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)

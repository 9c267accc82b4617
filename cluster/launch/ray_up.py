"""The commands with which `ray up` installs Lockstep, starts Ray and deploys the models."""

import re
from importlib.metadata import version
from pathlib import Path
from shlex import join, quote
from typing import Any

from lockstep.cluster.launch.cluster_file import ClusterFile
from lockstep.engine.errors import StartupError

_HOME = "~/.lockstep"
_ENVIRONMENT = (
    "RAY_USAGE_STATS_ENABLED=0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0",
    "RAY_worker_niceness=0",
    "RAY_gcs_rpc_server_reconnect_timeout_s=600",  # how long a worker waits for a silent head
    f"LOCKSTEP_DRAIN_FILE={_HOME}/draining",
    f'PATH={_HOME}/env/bin:"$PATH"',
)
_LIFT_LIMITS = "ulimit -n $(ulimit -Hn); ulimit -l $(ulimit -Hl)"  # RDMA locks memory
# Only requests pass through the object store, which would take 30% of the memory.
_RAY_START = f"{_LIFT_LIMITS}; ray start --object-store-memory={256 * 2**20}"


class Launch:
    """Builds the file for `ray up`: the user's machines, with our files and commands added."""

    def __init__(self, cluster: ClusterFile) -> None:
        self._cluster = cluster
        self._mounts: dict[str, str] = {}

    def ship(self, file: Path) -> str:
        """Have it copied to every node. Returns its path there, which a shell reads as it is."""
        file = file.expanduser()
        if not file.is_file():
            raise StartupError(f"there is no file {file}")
        name = re.sub(r"[^\w.+-]", "_", file.name, flags=re.ASCII)
        remote = f"{_HOME}/files/{len(self._mounts)}/{name}"
        self._mounts[remote] = str(file.resolve())
        return remote

    def contents(self, package: str, serving_config: str, timeout_s: int) -> dict[str, Any]:
        cluster = self._cluster
        install = _install(self._requirement(package), cluster.variables)
        setup = [*cluster.setup_commands, *self._require_weights(), *install]
        deploy = (
            f"lockstep bring-up --config {_HOME}/serving.yaml "
            f"--nodes {cluster.starting_nodes} --timeout {timeout_s}"
        )
        return cluster.model_dump(exclude_unset=True) | {
            "auth_mode": cluster.auth_mode,
            "file_mounts": cluster.file_mounts | self._mounts,
            "setup_commands": setup,
            "head_setup_commands": [  # never left out: Ray's defaults install old libraries
                *cluster.head_setup_commands,
                f"printf %s {quote(serving_config)} > {_HOME}/serving.yaml",
            ],
            "head_start_ray_commands": self._start_head(deploy),
            "worker_start_ray_commands": self._start_worker(),
        }

    def _require_weights(self) -> list[str]:
        """A node without the mount would fill its own disk, unnoticed."""
        if not (weights := self._cluster.weights):
            return []
        problem = quote(f"weights.path: {weights.path} is not a folder on this node")
        return [f"test -d {quote(weights.path)} || {{ echo {problem} >&2; false; }}"]

    def _requirement(self, package: str) -> str:
        if re.match(r"(git\+\w+|https?)://", package):
            return quote(package)
        if not package.endswith((".whl", ".tar.gz")):
            raise StartupError(
                "--package takes a git+https:// URL, a wheel, or an sdist such as "
                "`python -m build --sdist` makes in a clone"
            )
        return self.ship(Path(package))

    def _start_head(self, deploy: str) -> list[str]:
        start = f"{_RAY_START} --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml"
        if self._cluster.is_cloud:
            return ["ray stop", start, deploy]
        # The head's record outlasts `ray down`, and would say that the workers are still running.
        forget = f"rm -f /tmp/ray/cluster-{self._cluster.cluster_name}.state"
        address = quote(str(self._cluster.provider.head_ip))
        # Ray's newer autoscaler waits for ever for this provider to list the head. A driver must be
        # told too, or it prints a traceback for each line of the older one's log.
        older = "export RAY_enable_autoscaler_v2=0;"
        start = f"{older} {start} --node-ip-address={address}"
        return ["ray stop", forget, start, f"{older} {deploy}"]

    def _start_worker(self) -> list[str]:
        start = f"{_RAY_START} --address=$RAY_HEAD_IP:6379"
        if self._cluster.is_cloud:
            return ["ray stop", start]
        # Of a machine's addresses, the one that the head reached.
        start += " --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)"
        # It only forwards logs to drivers, and may never notice that the head has gone.
        start += " --include-log-monitor=false"
        watch = f"{_HOME}/env/bin/python -P -m lockstep.cluster.launch.head_watch $RAY_HEAD_IP 6379"
        return ["ray stop", start, f"nohup setsid -f {watch} </dev/null >/dev/null 2>&1"]


def _install(requirement: str, variables: dict[str, str]) -> list[str]:
    """The commands that install Lockstep on a node.

    A worker may be set up weeks after the head, and must have the same Ray and PyTorch.
    """
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in ("ray", "torch")]
    exports = [*_ENVIRONMENT, *(f"{name}={quote(value)}" for name, value in variables.items())]
    source = quote(f". {_HOME}/profile")
    return [
        f"test -x {_HOME}/env/bin/pip || python3 -m venv {_HOME}/env",
        f"printf 'export %s\\n' {join(exports)} > {_HOME}/profile",
        # `ray down` and `ray exec` find Ray only through this file.
        f"grep -qsxF {source} ~/.bashrc || printf '\\n%s\\n' {source} >> ~/.bashrc",
        # Two commits may share a version, which pip would take for no change.
        f"{_HOME}/env/bin/pip uninstall -q -y lockstep-serve",
        f"{_HOME}/env/bin/pip install -q {join(pins)} {requirement}",
    ]

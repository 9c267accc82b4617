"""A Ray of our own: one node, on loopback, behind a fresh token, that contacts nothing outside."""

import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

from lockstep.cluster.launch.node_watch import NodeWatch
from lockstep.cluster.launch.reaper import reaping
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 256 * 2**20  # only requests pass through it

# A socket's path has at most 107 bytes, and this is the longest that Ray adds to its folder's.
_ROOM_FOR_FOLDER = 107 - len("/ray/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store")
_SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")

_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps the node on loopback
    "SPT_NOENV": "1",  # a worker's title must not overwrite its environment, which the reaper reads
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",  # a line of JSON must stay one
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray's, about its own calls
    "RAY_worker_niceness": "0",  # at Ray's 15, any other program takes the cores from a step
    # The raylet starts a worker for each of its CPUs, and those import Serve while Ray comes up.
    "RAY_enable_worker_prestart": "1",
    "RAY_preload_python_modules": "lockstep.deployments.serve.preload",
    "RAY_prestart_worker_first_driver": "0",
    # Serve's threads would otherwise take turns on the cores that the kernels need.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    # Ray's own bookkeeping, which nobody reads on one node, would take a tenth of a core.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
}


@contextmanager
def private_environment() -> Iterator[None]:
    """Sets a private Ray's variables and home folder, and ends its processes on leaving.

    Enter before Ray is imported, which reads these settings once.
    """
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its settings were in place")
    original = dict(os.environ)
    home = tempfile.mkdtemp(prefix="lockstep-")
    with reaping(home):
        # A head node asks the cloud's metadata service where it is, unless this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        os.environ.setdefault("TRITON_HOME", str(Path.home()))  # compiled kernels outlast a run
        os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        os.environ["RAY_TMPDIR"] = ray_folder()
        os.environ.update(_SETTINGS, HOME=home, RAY_AUTH_TOKEN=secrets.token_hex(32))
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original)


def ray_folder() -> str:
    """Where Ray is to keep its sockets and logs: the usual place, if its sockets fit there."""
    usual = str(Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute())
    if len(os.fsencode(usual)) <= _ROOM_FOR_FOLDER:
        return usual
    for folder in _SHORT_FOLDERS:
        if os.access(folder, os.W_OK):
            logger.info("Ray's logs go in %s/ray: %s is too long for its sockets", folder, usual)
            return folder
    raise StartupError(
        f"{usual} is too long for Ray's sockets: set RAY_TMPDIR to a folder whose path has at "
        f"most {_ROOM_FOR_FOLDER} bytes"
    )


@contextmanager
def local_ray(rank_slots: int, gpus: int, serve_actors: int) -> Iterator[NodeWatch]:
    """Starts Ray, inside `private_environment`. If it fails, the block is cut short and raises.

    It readies workers for `serve_actors`, which would otherwise start one after another.
    """
    import ray

    from lockstep.cluster.ray_internals import IsolatedJob, passing_on_errors, starting_lightly
    from lockstep.cluster.replica.placement import RANK_SLOT

    try:
        try:
            # Ray's processes inherit the mask. A service manager signals them all, and they must
            # outlast the drain.
            with _holding_signals(), starting_lightly(lambda: import_module("ray.serve")):
                ray.init(
                    address="local",
                    job_config=IsolatedJob(),
                    num_cpus=serve_actors,  # no actor asks for any
                    num_gpus=gpus,  # those that PyTorch sees; Ray's own count may differ
                    resources={RANK_SLOT: rank_slots},
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                )
        except OSError as error:
            raise StartupError(f"Ray could not start: {error}") from error
        with (
            passing_on_errors(partial(logger.warning, "Ray says: %s")),
            (watch := NodeWatch(ray.util.get_node_ip_address())).watching(),
        ):
            yield watch
    finally:
        with _holding_signals():
            ray.shutdown()
            # Ray's native code has put back the default action, which would end the clean-up.
            signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


@contextmanager
def _holding_signals() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

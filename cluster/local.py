"""A Ray of our own: one node, on loopback, behind a fresh token, that contacts nothing outside."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lockstep.engine.errors import StartupError

_OBJECT_STORE_BYTES = 256 * 2**20  # only requests pass through it

_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps the node on loopback
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray's, about its own calls
    "RAY_worker_niceness": "0",  # at Ray's 15, any other program takes the cores from a step
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Serve's threads would otherwise take turns on the cores that the kernels need.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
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
    """Enter before Ray is imported: it reads these settings once."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its settings were in place")
    original = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as home:
        # A head node asks the cloud's metadata service where it is, unless this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        os.environ.setdefault("TRITON_HOME", str(Path.home()))  # compiled kernels outlast a run
        os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        os.environ.update(_SETTINGS, HOME=home, RAY_AUTH_TOKEN=secrets.token_hex(32))
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original)


@contextmanager
def local_ray(rank_slots: int, gpus: int) -> Iterator[None]:
    """Run inside `private_environment`. On leaving, every process that Ray started is gone."""
    import ray

    from lockstep.cluster.job import IsolatedJob
    from lockstep.cluster.placement import RANK_SLOT

    try:
        try:
            ray.init(
                address="local",
                job_config=IsolatedJob(),
                num_gpus=gpus,  # those that PyTorch sees; Ray's own count may differ
                resources={RANK_SLOT: rank_slots},
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
            )
        except OSError as error:
            raise StartupError(f"Ray could not start: {error}") from error
        yield
    finally:
        descendants = psutil.Process().children(recursive=True)
        ray.shutdown()
        for straggler in descendants:  # workers would take seconds to notice that Ray has gone
            with suppress(psutil.NoSuchProcess):
                straggler.kill()

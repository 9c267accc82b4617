"""The models and servers that tests share, and how tests are dealt out to worker processes.

It imports little: `pytest -m gpu` runs on machines that have neither Ray nor the API clients.
"""

import gc
import logging
import os
import signal
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read once, when anything first imports Triton

# A background job inherits a deafness to Ctrl-C, and would pass it on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)

GPU_TESTS = Path(__file__).with_name("gpu")
SHARED_SERVERS = ("server", "fast_server")
MOST_WORKERS = 4  # with more, the rest would only wait for the two that have a server


def allowed_cores():
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def pytest_xdist_auto_num_workers(config):
    """Only a plain `pytest` has workers. A run of chosen files or markers stays in one process."""
    is_plain = config.args_source == config.ArgsSource.TESTPATHS
    is_plain &= config.option.markexpr.startswith("not cluster") and not config.option.keyword
    workers = min(len(allowed_cores()), MOST_WORKERS)
    return workers if is_plain and workers > 1 else 0


def pytest_configure(config):
    """Gives each worker cores of its own, since an engine takes all those that it may use."""
    if (worker := getattr(config, "workerinput", None)) and (cores := allowed_cores()):
        number = int(worker["workerid"].removeprefix("gw"))
        sharers = min(worker["workercount"], len(cores))
        os.sched_setaffinity(0, cores[number % sharers :: sharers])
        torch.set_num_threads(len(allowed_cores()))


def pytest_ignore_collect(collection_path, config):
    is_elsewhere = collection_path.parent == GPU_TESTS.parent and collection_path != GPU_TESTS
    return (config.getoption("markexpr") in ("gpu", "triton") and is_elsewhere) or None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that last. The garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    """One worker runs all of a server's tests, or of a file's, so each fixture is made once."""
    servers = (name for name in SHARED_SERVERS if name in item.fixturenames)
    item.add_marker(pytest.mark.xdist_group(next(servers, item.path.stem)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Under `$LOCKSTEP_TEST_NO_SKIPS`, a test that lacks a program or a file fails."""
    report = yield
    if report.skipped and os.environ.get("LOCKSTEP_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[-1]} ($LOCKSTEP_TEST_NO_SKIPS is set)"
    return report


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def logging_everything():
    """`pipeline()` sets the level for the whole process."""
    logging.getLogger("lockstep").setLevel(logging.INFO)


@pytest.fixture
def reference():
    from lockstep.kernels.reference import ReferenceKernels

    return ReferenceKernels()


@pytest.fixture(scope="session")
def real_model():
    """For tests of what a trained model says, or of real sizes."""
    from lockstep.engine.checkpoint.locate import locate
    from support.models import REAL_MODEL

    return locate(REAL_MODEL)


@pytest.fixture(scope="session")
def fast_model(real_model, tmp_path_factory):
    """Small random weights, with the real model's tokenizer, chat template and context."""
    from support.models import write_stand_in

    return write_stand_in(real_model, tmp_path_factory.mktemp("fast"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Small random weights, with a SentencePiece tokenizer of a few hundred tokens."""
    from support.models import write_tiny_llama

    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(real_model):
    """The real model behind the real command. Starting Ray is slow, so tests share it."""
    from support.models import REAL_MODEL
    from support.servers import serving

    with serving(REAL_MODEL) as running:
        yield running


@pytest.fixture(scope="session")
def fast_server(fast_model):
    """For tests that need neither sensible text nor a reply that takes its time."""
    from support.servers import serving

    with serving(fast_model, "--served-model-name", "org/fast") as running:
        yield running


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built as the Dockerfile builds it."""
    from support.installs import Environment, copy_source, pip_steps_of_dockerfile

    folder = tmp_path_factory.mktemp("wheel")
    build, _ = pip_steps_of_dockerfile(folder)
    Environment(folder / "env").run(build, copy_source(folder / "source"))
    (built,) = folder.glob("*.whl")
    return built

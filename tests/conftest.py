"""Imports little: `pytest -m gpu` runs on machines that have neither Ray nor the API clients."""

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


def pytest_ignore_collect(collection_path, config):
    is_elsewhere = collection_path.parent == GPU_TESTS.parent and collection_path != GPU_TESTS
    return (config.getoption("markexpr") in ("gpu", "triton") and is_elsewhere) or None


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def reference():
    from lockstep.kernels.reference import ReferenceKernels

    return ReferenceKernels()


@pytest.fixture(scope="session")
def real_model():
    from lockstep.engine.checkpoint.locate import locate
    from support.models import REAL_MODEL

    return locate(REAL_MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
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
def wheel(tmp_path_factory):
    """Built as the Dockerfile builds it."""
    from support.installs import Environment, copy_source, pip_steps_of_dockerfile

    folder = tmp_path_factory.mktemp("wheel")
    build, _ = pip_steps_of_dockerfile(folder)
    Environment(folder / "env").run(build, copy_source(folder / "source"))
    (built,) = folder.glob("*.whl")
    return built

import pytest
from hypothesis import settings

from lockstep.engine.checkpoint.locate import locate
from support.models import REAL_MODEL, write_tiny_llama
from support.servers import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_model():
    return locate(REAL_MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def server(real_model):
    """The real model behind the real command. Starting Ray is slow, so tests share it."""
    with serving(REAL_MODEL) as running:
        yield running

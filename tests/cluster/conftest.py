import pytest

from support.servers import wait_until


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """A model's entry in a config file."""
    small = {"device": "cpu", "threads": 1, "kv_cache_tokens": 32768}
    return {"model": str(tiny_model), "served_model_name": "tiny", **small}


@pytest.fixture
def server(cluster):
    """The server of the module's `cluster`, once its two groups are up and idle."""
    server = cluster.server
    wait_until(lambda: len(server.replicas()) == 2 and server.is_idle(), 300)
    return server

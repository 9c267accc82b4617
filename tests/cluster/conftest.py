import pytest


@pytest.fixture(scope="session")
def tiny(tiny_model):
    """A model's entry in a config file."""
    small = {"device": "cpu", "threads": 1, "kv_cache_tokens": 32768}
    return {"model": str(tiny_model), "served_model_name": "tiny", **small}

import pytest

from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.host import Memory
from lockstep.engine.memory import Footprint, cache_blocks, context_length
from support.engines import driving, request

MIB = 2**20
FOOTPRINT = Footprint(weights_bytes=300 * MIB, step_bytes=100 * MIB, block_bytes=MIB)
MEMORY = Memory(total_bytes=2000 * MIB, free_bytes=1100 * MIB)


def blocks(**settings):
    return cache_blocks(EngineConfig(model="any", **settings), FOOTPRINT, MEMORY, context=4096)


def test_the_cache_takes_what_the_weights_and_a_step_leave():
    assert blocks() == 500
    assert blocks(gpu_memory_utilization=0.3) == 600 - 300 - 100
    assert blocks(gpu_memory_utilization=1) == 1000
    assert blocks(kv_cache_tokens=12_800) == 800
    assert blocks(max_num_seqs=1) == 256


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"gpu_memory_utilization": 0.1}, "0 MiB is left after 300 MiB of weights"),
        ({"gpu_memory_utilization": 0.3, "max_model_len": 4096}, "lower --max-model-len"),
        ({"kv_cache_tokens": 10**6}, "lower --kv-cache-tokens"),
    ],
)
def test_a_cache_that_cannot_fit_is_refused_with_the_sizes(settings, advice):
    with pytest.raises(StartupError, match=advice):
        blocks(**settings)


def test_a_context_that_cannot_be_served_is_refused():
    with pytest.raises(StartupError, match="trained for 4096"):
        context_length(EngineConfig(model="any", max_model_len=5000), 4096)
    with pytest.raises(StartupError, match="holds only 512"):
        context_length(EngineConfig(model="any", max_model_len=600, kv_cache_tokens=512), 4096)


def test_a_request_larger_than_the_cache_is_refused_and_one_as_large_is_served(tiny_model):
    with driving(tiny_model, kv_cache_tokens=512) as driver:
        too_long, just_fits = driver.run(
            request([5] * 500, max_tokens=100), request([5] * 500, max_tokens=12, ignore_eos=True)
        )
    assert isinstance(too_long.error, RequestError)
    assert len(just_fits.tokens) == 12

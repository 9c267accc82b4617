import pytest

from lockstep.cli.bench.gpu.shapes import SHAPES
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.discovery import with_device
from lockstep.engine.devices.host import Memory
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.families.llama import Llama
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.worker.memory import (
    Footprint,
    cache_blocks,
    context_length,
    require_fit_on_gpu,
)
from support.engines import driving, request

MIB = 2**20
FOOTPRINT = Footprint(weights_bytes=300 * MIB, step_bytes=100 * MIB, block_bytes={"full": MIB})
MEMORY = Memory(total_bytes=2000 * MIB, free_bytes=1100 * MIB)


def blocks(**settings):
    config = EngineConfig(model="any", **settings)
    return cache_blocks(
        config, FOOTPRINT, MEMORY, CacheLayout(("full",), 4096, config.max_num_seqs)
    )


def test_the_cache_takes_what_the_weights_and_a_step_leave():
    assert blocks() == 500
    assert blocks(gpu_memory_utilization=0.3) == 600 - 300 - 100
    assert blocks(gpu_memory_utilization=1) == 1000
    assert blocks(kv_cache_tokens=12_800) == 800
    assert blocks(kv_cache_share=0.8) == 800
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


def test_a_context_that_cannot_be_served_is_refused(tiny_model):
    spec = Checkpoint.open(tiny_model).spec
    with pytest.raises(StartupError, match=f"trained for {spec.context_length}"):
        context_length(EngineConfig(model="any", max_model_len=spec.context_length + 1), spec)
    with pytest.raises(StartupError, match="holds only 512"):
        context_length(EngineConfig(model="any", max_model_len=600, kv_cache_tokens=512), spec)


def test_a_request_larger_than_the_cache_is_refused_and_one_as_large_is_served(tiny_model):
    with driving(tiny_model, kv_cache_tokens=512) as driver:
        too_long, just_fits = driver.run(
            request([5] * 500, max_tokens=100), request([5] * 500, max_tokens=12, ignore_eos=True)
        )
    assert isinstance(too_long.error, RequestError)
    assert len(just_fits.tokens) == 12


H100 = Memory(total_bytes=80 * 2**30, free_bytes=79 * 2**30)


def test_a_gpu_s_cache_takes_all_of_its_share_but_leaves_headroom():
    def gpu_blocks(**settings):
        config = EngineConfig(model="any", device="cuda", **settings)
        return cache_blocks(
            config, FOOTPRINT, H100, CacheLayout(("full",), 8192, config.max_num_seqs)
        )

    assert gpu_blocks() == 72 * 1024 - 300 - 100
    assert gpu_blocks(gpu_memory_utilization=1) == 79 * 1024 - 512 - 100


def test_a_model_too_large_for_its_gpus_is_told_the_smallest_size_that_fits():
    def require(size, memory):
        config = EngineConfig(model="any", device="cuda", tensor_parallel_size=size)
        require_fit_on_gpu(config, Llama(**SHAPES["70b"]).spec(), memory)

    with pytest.raises(StartupError, match=r"131\.4 GiB for weights.*of its 80\.0 GiB.*--tp 2$"):
        require(1, H100)
    require(2, H100)
    with pytest.raises(StartupError, match=r"--tp 7$"):
        require(2, Memory(24 * 2**30, 24 * 2**30))
    with pytest.raises(StartupError, match=r"leave only 1\.0 GiB free.*no --tp or --pp is enough"):
        require(2, Memory(80 * 2**30, 2**30))


def test_the_device_follows_the_gpus_and_the_other_settings():
    def device(gpus, **settings):
        return with_device(EngineConfig(model="any", **settings), ranks=2, gpus=gpus).device

    assert [device(0), device(2), device(2, kernels="avx2")] == ["cpu", "cuda", "cpu"]
    with pytest.raises(StartupError, match="PyTorch sees 1"):
        device(1)
    with pytest.raises(StartupError, match="--threads is for a CPU"):
        device(2, device="cuda", threads=4)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(28, 4, 8), (14, 2, 4), (40, 8, 16)])
def test_ranks_that_outnumber_the_kv_heads_cache_one_each(heads, kv_heads, size):
    shape = SHAPES["8b"] | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    spec = Llama(**shape, head_dim=128).spec()
    assert {spec.attention[0].heads(Shard(rank, size)).key_values for rank in range(size)} == {1}


@pytest.mark.parametrize("pools", [("full", 128), (1024,), ("full", "state"), ("full", 4096, 512)])
def test_all_pools_together_fill_the_room_and_no_more(pools):
    layout = CacheLayout(pools, context=32_768, sequences=256, step_tokens=512)
    footprint = Footprint(300 * MIB, 100 * MIB, dict.fromkeys(pools, MIB // 4))
    fitting = cache_blocks(EngineConfig(model="any"), footprint, MEMORY, layout)
    sizes = [footprint.cache_bytes(layout, each) for each in (fitting, fitting + 1)]
    assert sizes[0] <= 500 * MIB < sizes[1]

"""What only a device can show, on random weights in the shape of Llama 3.2 1B."""

import gc

import pytest
import torch

from lockstep.cli.bench.shapes import SHAPES, write_shape
from lockstep.engine.errors import StartupError
from support.engines import driving, random_prompt, request

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "load_format": "dummy"}


@pytest.fixture(autouse=True)
def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_shape(SHAPES["1b"], tmp_path_factory.mktemp("1b"))


def require_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"NCCL is untested at this size: it needs {count} GPUs")


def probe():
    settings = {
        "seed": 1,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "logit_bias": {5: 1},
    }
    return request(
        random_prompt(1500, seed=0), max_tokens=64, ignore_eos=True, logprobs=5, **settings
    )


def crowd(size):
    return [
        request(random_prompt(1 + 7 * n, seed=n), max_tokens=1 + n % 90) for n in range(1, size)
    ]


@pytest.mark.parametrize(
    "variation",
    [{}, {"max_num_batched_tokens": 100}, *({"tensor_parallel_size": n} for n in (2, 3, 8))],
    ids=str,
)
def test_nothing_but_the_request_changes_a_bit(model, variation):
    require_gpus(variation.get("tensor_parallel_size", 1))
    replies = []
    for settings in ({"enforce_eager": True}, variation):
        with driving(model, kv_cache_tokens=2**15, **ON_GPU, **settings) as driver:
            replies += [driver.run(*crowd(size), probe())[-1].tokens for size in (1, 20, 200)]
    assert len(replies[0]) == 64
    assert all(reply == replies[0] for reply in replies)


def test_a_step_never_waits_for_the_device(model):
    with driving(model, kv_cache_tokens=2**15, **ON_GPU) as driver:
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs = driver.run(probe(), *crowd(20))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not any(output.error for output in outputs)


def test_the_heaviest_load_fits_when_all_memory_is_allowed(model):
    heavy = {"max_tokens": 8, "logprobs": 20, "prompt_logprobs": 20, "repetition_penalty": 1.1}
    with driving(model, gpu_memory_utilization=1, max_num_seqs=512, **ON_GPU) as driver:
        outputs = driver.run(*(request(random_prompt(40, seed=n), **heavy) for n in range(600)))
    assert not any(output.error for output in outputs)


def test_a_model_too_large_is_refused_before_it_loads(tmp_path):
    folder = write_shape(SHAPES["70b"], tmp_path)
    with (
        pytest.raises(StartupError, match="the smallest size"),
        driving(folder, gpu_memory_utilization=0.5, **ON_GPU),
    ):
        pass


def test_all_reduce_stays_close_to_the_exact_result(model):
    require_gpus(2)
    scores = []
    for exact in (True, False):
        with driving(
            model, kv_cache_tokens=2**15, tensor_parallel_size=2, exact=exact, **ON_GPU
        ) as driver:
            (output,) = driver.run(
                request(random_prompt(50, seed=0), max_tokens=0, prompt_logprobs=0)
            )
        scores.append(torch.tensor([token.logprob for token in output.prompt_tokens]))
    assert (scores[0] - scores[1]).abs().mean() < 0.1  # unrelated results differ by about 1

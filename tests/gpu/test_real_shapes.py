"""What only a device can show, on random weights in the shapes of Llama 3.

`test_doctor.py` has the rest: exactness with graphs and over NCCL, and the heaviest load.
"""

import gc

import pytest
import torch

from lockstep.cli.bench.gpu.shapes import SHAPES, write_shape
from lockstep.engine.errors import StartupError
from support.engines import driving, random_prompt, request

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "load_format": "dummy"}


@pytest.fixture(autouse=True)
def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def test_a_model_too_large_is_refused_before_it_loads(tmp_path):
    folder = write_shape(SHAPES["70b"], tmp_path)
    with (
        pytest.raises(StartupError, match="the smallest size"),
        driving(folder, gpu_memory_utilization=0.5, **ON_GPU),
    ):
        pass


def test_all_reduce_stays_close_to_the_exact_result(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    model, scores = write_shape(SHAPES["1b"], tmp_path), []
    for exact in (True, False):
        with driving(
            model, kv_cache_tokens=2**15, tensor_parallel_size=2, exact=exact, **ON_GPU
        ) as driver:
            (output,) = driver.run(
                request(random_prompt(50, seed=0), max_tokens=0, prompt_logprobs=0)
            )
        scores.append(torch.tensor([token.logprob for token in output.prompt_tokens]))
    assert (scores[0] - scores[1]).abs().mean() < 0.1  # unrelated results differ by about 1

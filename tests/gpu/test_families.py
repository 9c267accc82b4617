"""The families that bring operations of their own, on the Triton kernels."""

from functools import partial

import pytest
import torch

from support.engines import driving, random_prompt, request
from support.families import WRITERS
from support.lines import write_line

PROMPT = random_prompt(24, seed=1, vocabulary=360)


@pytest.mark.parametrize(
    "family",
    [
        *("falcon-40b", "yuan", "gpt2", "olmo2", "ministral3", "gemma4_text", "gemma4", "gpt_oss"),
        *("qwen3_next", "nemotron_h/latent", "deepseek_v3"),
    ],
)
def test_is_accurate_and_chunking_changes_no_bit(family, target, dtype, tmp_path):
    oracle, replies = WRITERS.get(family, partial(write_line, family))(tmp_path), []
    for budget in (64, 9):
        with driving(tmp_path, max_num_batched_tokens=budget, **target.settings) as driver:
            (output,) = driver.run(
                request(
                    PROMPT,
                    max_tokens=2,
                    ignore_eos=True,
                    temperature=0,
                    logprobs=0,
                    prompt_logprobs=0,
                )
            )
        assert output.error is None
        replies.append(output.prompt_tokens + output.tokens)
    assert replies[0] == replies[1]

    tokens = PROMPT[:1] + [token.id for token in replies[0]]
    with torch.inference_mode():
        expected = oracle(tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    errors = (torch.tensor([token.logprob for token in replies[0]]) - expected).abs()
    # The median, since a rounding may rightly send a token to another expert.
    assert errors.median() < 8 * torch.finfo(dtype).eps

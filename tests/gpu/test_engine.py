"""A tiny model through the whole engine, on the Triton kernels."""

import pytest
import torch

from lockstep.engine.request import Output
from lockstep.engine.text.reply import Reply
from support.engines import driving, ids, random_prompt, request
from support.models import oracle_logprobs, tokenizer_in

PROMPT = random_prompt(37, seed=1)


def probes():
    common = {"max_tokens": 4, "ignore_eos": True, "logprobs": 3}
    return [
        request(PROMPT, temperature=0, prompt_logprobs=0, **common),
        request(PROMPT, seed=1, top_k=40, top_p=0.8, repetition_penalty=1.1, **common),
        request(PROMPT[:3], seed=2, logit_bias={7: 5}, **common),
    ]


def bits(outputs: list[Output]):
    assert not any(output.error for output in outputs)
    return [(output.prompt_tokens, output.tokens) for output in outputs]


@pytest.mark.parametrize("exact", [True, False])
def test_it_writes_text_as_accurately_as_transformers_in_the_same_type(
    tiny_model, target, dtype, exact
):
    probe = probes()[0]
    with driving(tiny_model, exact=exact, **target.settings) as driver:
        (output,) = driver.run(probe)
    assert Reply(tokenizer_in(tiny_model), probe).add(output).text

    tokens = PROMPT + ids(output)
    ours = torch.tensor([token.logprob for token in output.prompt_tokens + output.tokens])
    truth, narrow = (
        oracle_logprobs(tiny_model, tokens, each)[range(len(tokens) - 1), tokens[1:]]
        for each in (torch.float64, dtype)
    )
    assert (ours - truth).abs().mean() <= 1.5 * (narrow - truth).abs().mean()


def test_batching_padding_chunking_and_ranks_change_no_bit(tiny_model, target):
    with driving(tiny_model, enforce_eager=True, **target.settings) as driver:
        alone = bits([driver.run(probe)[0] for probe in probes()])
    variations = [{}, {"max_num_batched_tokens": 13}]
    if target.device == "cpu" or torch.cuda.device_count() > 1:
        variations.append({"tensor_parallel_size": 2})
    for settings in variations:
        with driving(tiny_model, **settings, **target.settings) as driver:
            assert bits(driver.run(*probes())) == alone, settings

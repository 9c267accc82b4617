"""Ranks, long lists of alternatives, and the modes, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.generation import logits_process as processors

from support.engines import driving, ids, random_prompt, request
from support.models import oracle_logprobs, tokenizer_in

PROMPT = random_prompt(30, seed=1, vocabulary=300)


def test_every_token_has_its_rank_and_up_to_100_alternatives(tiny_model):
    with driving(tiny_model) as driver:
        many, none = driver.run(
            *(request(PROMPT, max_tokens=0, prompt_logprobs=n) for n in (100, 0))
        )
    order = oracle_logprobs(tiny_model, PROMPT).argsort(descending=True).tolist()
    for row, token, bare in zip(order, many.prompt_tokens, none.prompt_tokens, strict=False):
        assert token.rank == bare.rank == row.index(token.id) + 1
        assert {each.id for each in token.alternatives} == set(row[:100])
        assert (bare.logprob, bare.alternatives) == (token.logprob, ())


SETTINGS = [
    ({"temperature": 0.5}, [processors.TemperatureLogitsWarper(0.5)]),
    (
        {"top_k": 4, "repetition_penalty": 1.5},
        [processors.RepetitionPenaltyLogitsProcessor(1.5), processors.TopKLogitsWarper(4)],
    ),
    (
        {"temperature": 0.7, "top_p": 0.5},
        [processors.TemperatureLogitsWarper(0.7), processors.TopPLogitsWarper(0.5)],
    ),
    ({"min_p": 0.3}, [processors.MinPLogitsWarper(0.3)]),
    ({"temperature": 0, "top_k": 2}, []),
]


@pytest.mark.parametrize("mode", ["processed_logprobs", "processed_logits", "raw_logits"])
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_mode_reports_what_transformers_finds_and_changes_no_token(tiny_model, mode, kernels):
    def requests():
        return [
            request(PROMPT, max_tokens=4, ignore_eos=True, seed=3, logprobs=30, **it)
            for it, _ in SETTINGS
        ]

    with (
        driving(tiny_model, kernels=kernels) as raw,
        driving(tiny_model, logprobs_mode=mode, kernels=kernels) as driver,
    ):
        outputs = driver.run(*requests(), request(PROMPT))[:-1]
        assert list(map(ids, outputs)) == list(map(ids, raw.run(*requests())))
        if kernels == "auto":
            assert [driver.run(each)[0].tokens for each in requests()] == [
                it.tokens for it in outputs
            ]
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    for output, (_, steps) in zip(outputs, SETTINGS, strict=True):
        context, last = torch.tensor([PROMPT + ids(output)[:-1]]), output.tokens[-1]
        scores = model(context).logits[:, -1].detach()
        if mode != "raw_logits":
            drawable = scores[:, : tokenizer_in(tiny_model).token_count]
            scores = processors.LogitsProcessorList(steps)(context, drawable)
        expected = (scores.log_softmax(-1) if mode.endswith("logprobs") else scores)[0]
        best = {
            at: float(expected[at])
            for at in expected.topk(30).indices.tolist()
            if expected[at].isfinite()
        }
        assert dict(last.alternatives) == pytest.approx(best, abs=1e-4)
        assert last.logprob == pytest.approx(float(expected[last.id]), abs=1e-4)

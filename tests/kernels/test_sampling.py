import numpy as np
import pytest
import torch
import transformers

from lockstep.kernels.harness import draw, masked, mixed_settings, table_of
from lockstep.kernels.interface import NO_TOKEN


@pytest.mark.parametrize("vocabulary", [1, 7, 1001])
def test_draws_what_the_reference_draws(kernels, reference, vocabulary):
    logits, table = mixed_settings(400, vocabulary)
    assert torch.equal(draw(kernels, logits, table), draw(reference, logits, table))


@pytest.mark.parametrize("across", ["keys", "positions"])
def test_draws_follow_the_distribution_that_transformers_defines(kernels, across):
    logits, draws = torch.randn(1, 30) * 2, 40_000
    warped = logits
    for warper in (
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(20),
        transformers.TopPLogitsWarper(0.95),
        transformers.MinPLogitsWarper(0.02),
    ):
        warped = warper(None, warped)
    expected = warped.softmax(-1)[0] * draws

    table = table_of(draws, temperature=1.3, top_k=20, top_p=0.95, min_p=0.02)
    varying, fixed = torch.arange(draws, dtype=torch.int32), torch.zeros(draws, dtype=torch.int32)
    tokens = torch.empty_like(varying)
    places = (varying, fixed) if across == "keys" else (fixed, varying)
    kernels.sample(logits.expand(draws, -1), *places, table, tokens)
    assert ((tokens.bincount(minlength=30) - expected).abs() <= 4 * expected.sqrt()).all()


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_unusable_row_draws_no_token(kernels, reference, temperature):
    logits = torch.full((4, 37), -torch.inf)
    logits[1:, 3] = 0
    logits[1, 36], logits[2, 0] = torch.nan, torch.inf
    table = table_of(4, temperature=temperature, top_k=5, top_p=0.5)
    for path in (kernels, reference):
        assert draw(path, logits, table).tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 3]


def test_penalties_follow_their_definitions(kernels, reference):
    table = table_of(
        1, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, prompt_length=2
    )
    table.history[0, :8] = torch.tensor([0, 1, 1, 2, 2, NO_TOKEN, 2, 3])
    for path in (kernels, reference):
        logits = torch.tensor([[4.0, -4.0, 4.0, 4.0]])
        path.penalise(logits, *torch.tensor([[0], [6]], dtype=torch.int32), table)
        assert logits.tolist() == [[2, -8 - 0.5 - 0.25, 2 - 0.5 - 0.75, 4]]


def test_log_sum_exp_is_accurate_and_the_same_everywhere(every_native_path):
    logits = torch.randn(9, 49_153) * 5
    sums = torch.empty(len(every_native_path), 9)
    for kernels, out in zip(every_native_path, sums, strict=True):
        kernels.log_sum_exp(logits, out)
    assert (sums == sums[0]).all()
    torch.testing.assert_close(sums[0], logits.double().logsumexp(-1).float())


def test_a_bitmask_bans_the_tokens_whose_bits_are_clear(kernels, reference):
    logits, allowed = torch.randn(4, 100), np.random.default_rng(0).random((2, 128)) < 0.5
    allowed[0, 32:64], allowed[1, :32] = True, False
    masks = torch.from_numpy(np.packbits(allowed, 1, bitorder="little").view(np.int32))
    expected = logits.clone()
    expected[[3, 1]] = logits[[3, 1]].where(torch.from_numpy(allowed[:, :100]), -torch.inf)
    for path in (kernels, reference):
        assert torch.equal(masked(path, logits, [3, 1], masks), expected)

import pytest
import torch

from lockstep.kernels.harness import draw, masked, mixed_settings, moved, table_of
from lockstep.kernels.interface import NO_TOKEN


@pytest.mark.parametrize(("rows", "vocabulary"), [(8, 1), (120, 301), (40, 9001)])
def test_draws_what_the_reference_draws(kernels, reference, rows, vocabulary):
    logits, table = mixed_settings(rows, vocabulary)
    logits[:, 1::7] = -torch.inf
    assert torch.equal(draw(kernels, logits, table), draw(reference, logits, table))


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_unusable_row_draws_no_token(kernels, temperature):
    logits = torch.full((4, 37), -torch.inf)
    logits[1:, 3] = 0
    logits[1, 36], logits[2, 0] = torch.nan, torch.inf
    table = table_of(4, temperature=temperature, top_k=5, top_p=0.5)
    assert draw(kernels, logits, table).tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 3]


@pytest.mark.parametrize("top_p", [1, 0.5, 0.02])
def test_the_cut_offs_hold_across_parts(kernels, reference, top_p):
    """Flat rows, whose candidates are often rejected; some with ties, some nearly all banned."""
    top_k = torch.tensor([0, 1, 7, 256, 257, 7, 256, 257, 7, 256])
    logits = torch.randn(len(top_k), 8300) / 4
    logits[5:8] = logits[5:8].mul(8).round() / 8
    logits[8:, 3:8297] = -torch.inf
    table = table_of(len(logits), top_k=top_k, top_p=top_p)
    assert torch.equal(draw(kernels, logits, table), draw(reference, logits, table))


def test_a_bitmask_bans_what_the_reference_bans(kernels, reference):
    logits, masks = (
        torch.randn(4, 4201),
        torch.randint(-(2**31), 2**31, (2, 133), dtype=torch.int32),
    )
    assert torch.equal(*(masked(path, logits, [3, 1], masks) for path in (kernels, reference)))


def test_penalties_have_the_bits_of_the_reference(kernels, reference):
    table = table_of(
        3,
        positions=1500,
        repetition_penalty=torch.tensor([1, 1.002, 0.7]),
        presence_penalty=torch.tensor([0, 0.3, -1]),
        frequency_penalty=torch.tensor([0, 0.1, 0]),
        prompt_length=torch.tensor([1, 700, 5]),
        history=torch.randint(-1, 1300, (3, 1500)),
    )
    places, logits = (
        torch.tensor([[2, 0, 1], [4, 900, 1400]], dtype=torch.int32),
        torch.randn(3, 1290),
    )
    ours = logits.to(kernels.device, copy=True)
    kernels.penalise(ours, *places.to(kernels.device), moved(table, kernels.device))
    reference.penalise(logits, *places, table)
    assert torch.equal(ours.cpu(), logits)


def test_log_sum_exp_is_accurate_and_ignores_other_rows(kernels):
    logits = torch.randn(3, 9001, device=kernels.device) * 5
    sums, alone = logits.new_empty(3), logits.new_empty(1)
    kernels.log_sum_exp(logits, sums)
    kernels.log_sum_exp(logits[1:2], alone)
    torch.testing.assert_close(sums, logits.double().logsumexp(-1).float())
    assert sums[1] == alone

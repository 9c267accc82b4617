import pytest
import torch

from lockstep.kernels.harness import recur_in_chunks
from lockstep.kernels.layout import RecurrentHeads


@pytest.mark.parametrize("is_mamba", [False, True])
def test_it_matches_the_reference_in_any_chunks(kernels, reference, dtype, assert_close, is_mamba):
    heads = RecurrentHeads(
        keys=2, values=3, key_size=100, value_size=20, group_size=2, group_offset=1
    )
    sequences = [torch.randn(length, heads.qkv_width + 6).to(dtype) / 2 for length in (1, 7)]
    whole = recur_in_chunks(kernels, heads, is_mamba, sequences, 7)
    assert_close(whole, recur_in_chunks(reference, heads, is_mamba, sequences, 7))
    for chunk in (1, 3):
        assert torch.equal(recur_in_chunks(kernels, heads, is_mamba, sequences, chunk), whole)

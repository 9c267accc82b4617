from itertools import cycle

import pytest
import torch

from lockstep.kernels.harness import recur_in_chunks
from lockstep.kernels.layout import RecurrentHeads


@pytest.mark.parametrize("is_mamba", [False, True])
@pytest.mark.parametrize(
    "heads",
    [
        RecurrentHeads(
            keys=2, values=3, key_size=128, value_size=128, group_size=2, group_offset=1
        ),
        RecurrentHeads(keys=1, values=2, key_size=5, value_size=70, group_size=2),
        RecurrentHeads(keys=0, values=0, key_size=16, value_size=16, group_size=2),
    ],
    ids=str,
)
def test_it_matches_the_reference_in_any_chunks(every_native_path, reference, heads, is_mamba):
    sequences = [torch.randn(length, heads.qkv_width + 2 * heads.values) for length in (1, 3, 40)]
    first, *others = (
        recur_in_chunks(kernels, heads, is_mamba, sequences, chunk)
        for kernels, chunk in zip(every_native_path, cycle([40, 1, 2, 7]))
    )
    expected = recur_in_chunks(reference, heads, is_mamba, sequences, 5)
    torch.testing.assert_close(first, expected, rtol=1e-5, atol=1e-5)
    assert all(torch.equal(first, other) for other in others)

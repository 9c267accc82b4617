import pytest
import torch

from lockstep.kernels.harness import rank_major
from lockstep.kernels.operands import Norm


def test_an_embedding_is_the_stored_row_or_zeros(kernels, dtype):
    table = torch.randn(9, 1100).to(dtype)
    tokens = torch.tensor([*range(100, 109), 99, 109, -1, 2**31 - 1], dtype=torch.int32)
    out = torch.full((13, 1100), torch.nan, dtype=dtype, device=kernels.device)
    kernels.embed(tokens.to(kernels.device), kernels.pack([table]), 100, out)
    assert torch.equal(out.cpu(), torch.cat([table, table.new_zeros(4, 1100)]))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("width", [1, 120, 4096, 5120])
def test_the_norm_is_accurate_and_ignores_other_rows(
    kernels, reference, dtype, assert_close, width, adds
):
    inputs, gain = (
        (torch.randn(2, 5, width) * torch.logspace(-2, 3, 5)[:, None]).to(dtype),
        torch.randn(width),
    )

    def stream_and_normed(path, rows):
        both = inputs[:, rows].clone().to(path.device)
        path.norm(both[0], Norm(gain.to(path.device), 1e-5), both[1], both[1] if adds else None)
        return both

    whole = stream_and_normed(kernels, slice(None))
    assert_close(whole, stream_and_normed(reference, slice(None)))
    assert torch.equal(stream_and_normed(kernels, slice(3, 4)), whole[:, 3:4])


def test_a_rank_major_residual_stream_changes_no_bit(kernels, dtype):
    table, tokens = torch.randn(3, 1100).to(kernels.device, dtype), torch.tensor([2, 0, 1])
    stream = rank_major(torch.zeros_like(table), ranks=4, share=384)
    kernels.embed(tokens.int().to(kernels.device), kernels.pack([table]), 0, stream)
    assert torch.equal(stream.nan_to_num(), rank_major(table[tokens], 4, 384).nan_to_num())

    norm, normed = Norm(torch.randn(1100).to(kernels.device), 1e-5), table.new_empty(2, 3, 1100)
    kernels.norm(stream, norm, normed[0])
    kernels.norm(table[tokens], norm, normed[1])
    assert torch.equal(*normed)

"""PyTorch references, as a back end with no kernels of its own for them runs them."""

import pytest
import torch

from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.fallback import fallback
from lockstep.kernels.interface import Kernels
from lockstep.kernels.operands import Norm


class Unfinished(CpuKernels):
    norm = Kernels.norm

    @fallback("x", "scales", "out")
    def scaled_silu(self, x, scales, out):
        out.copy_(torch.nn.functional.silu(x) * scales.view(-1, *[1] * (x.dim() - 1)))


def scaled_silu(x, scales):
    Unfinished(1).scaled_silu(x, scales, out := torch.empty_like(x))
    return out


@pytest.mark.parametrize("seed", range(5))
def test_a_head_s_bits_do_not_depend_on_the_other_tokens_or_heads(seed):
    torch.manual_seed(seed)
    x, scales = torch.randn(9, 6, 20), torch.rand(9)
    whole = scaled_silu(x, scales)
    torch.testing.assert_close(whole, torch.nn.functional.silu(x) * scales[:, None, None])
    for tokens, heads in (slice(3, 4), slice(6)), (slice(9), slice(1, 3)), (slice(2, 7), slice(0)):
        assert torch.equal(scaled_silu(x[tokens, heads], scales[tokens]), whole[tokens, heads])


@pytest.mark.parametrize("edge", [32, 96, 192])
def test_a_column_s_bits_do_not_depend_on_where_ranks_divide_the_row(edge):
    x, scales = torch.randn(50, 203), torch.rand(50)
    parts = [scaled_silu(part, scales) for part in x.tensor_split([edge], dim=1)]
    assert torch.equal(torch.cat(parts, dim=1), scaled_silu(x, scales))


def test_it_writes_in_place_as_the_kernel_does():
    norm, results = Norm(torch.rand(70), 1e-6), []
    for kernels in (CpuKernels(1), Unfinished(1)):
        torch.manual_seed(0)
        x, addend = torch.randn(2, 5, 70)
        kernels.norm(x, norm, addend, addend=addend)
        results.append((x, addend))
    torch.testing.assert_close(*results)


def test_a_step_with_a_reference_is_not_captured_and_the_next_is():
    kernels, x = Unfinished(1), torch.ones(1, 32)
    weights = kernels.pack([torch.ones(32, 32)])
    assert kernels.capture(lambda: kernels.norm(x, Norm(x[0], 1e-6), x)) is None
    out = torch.zeros(1, 32)
    kernels.capture(lambda: kernels.linear(x, weights, out))()
    assert out.tolist() == [[32] * 32]

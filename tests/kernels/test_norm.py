import pytest
import torch

from lockstep.kernels.operands import Norm


def normed(kernels, x, gain):
    out = torch.empty_like(x)
    kernels.norm(x, Norm(gain, 1e-5), out)
    return out


@pytest.mark.parametrize("width", [1, 15, 64, 577, 4096])
def test_is_accurate_and_the_same_everywhere(every_native_path, reference, width):
    x, gain = torch.randn(40, width) * torch.logspace(-4, 4, 40)[:, None], torch.randn(width)
    whole = normed(every_native_path[0], x, gain)
    torch.testing.assert_close(whole, normed(reference, x, gain))
    for kernels in every_native_path:
        assert torch.equal(normed(kernels, x, gain), whole)
        assert torch.equal(normed(kernels, x[7:8], gain), whole[7:8])


def test_an_addend_joins_the_stream_first_and_may_be_overwritten(kernels, reference):
    for path in (kernels, reference):
        x, addend, gain = torch.randn(3, 77), torch.randn(3, 77), torch.randn(77)
        total = x + addend
        path.norm(x, Norm(gain, 1e-5), addend, addend)
        assert torch.equal(x, total)
        assert torch.equal(addend, normed(path, total, gain))

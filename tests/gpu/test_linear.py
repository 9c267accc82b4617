import pytest
import torch

from support.operations import products


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (1, 1, 1),
        (1, 64, 1024),
        (5, 33, 7),
        (17, 47, 1300),
        (130, 70, 600),
        (3, 0, 8),
        (1100, 70, 16),
    ],
)
def test_matches_the_reference(kernels, reference, dtype, assert_close, rows, outputs, inputs):
    x = torch.randn(rows, inputs).to(dtype)
    weights = (torch.randn(2, outputs, inputs) * inputs**-0.5).to(dtype)
    assert_close(products(kernels, x, *weights), products(reference, x, *weights))


@pytest.mark.parametrize("inputs", [300, 2048, 2500])
def test_every_variant_gives_the_same_float32_sums(kernels, dtype, inputs, monkeypatch):
    x, weights = (
        torch.randn(70, inputs).to(kernels.device, dtype),
        torch.randn(150, inputs).to(dtype),
    )

    def sums(rows, outputs):
        out = torch.empty(len(x[rows]), len(weights[outputs]), device=kernels.device)
        kernels.linear(x[rows], kernels.pack([weights[outputs]]), out)
        return out

    with monkeypatch.context() as patch:  # as a product too large to split would run
        patch.setattr("lockstep.kernels.cuda.linear._MOST_SPLIT_TILES", 0)
        whole = sums(slice(None), slice(None))
        assert torch.equal(sums(slice(1), slice(None)), whole[:1])
    for count in (1, 2, 16, 17, 64, 65):
        rows, outputs = slice(5, 5 + count), slice(9, 100)
        assert torch.equal(sums(rows, outputs), whole[rows, outputs])


def test_every_variant_gives_the_same_epilogues(kernels, dtype, monkeypatch):
    x, weights = torch.randn(70, 1024).to(dtype), (torch.randn(2, 64, 1024) / 32).to(dtype)
    with monkeypatch.context() as patch:
        patch.setattr("lockstep.kernels.cuda.linear._MOST_SPLIT_TILES", 0)
        whole = products(kernels, x, *weights)
    for rows in (1, 20):
        assert torch.equal(products(kernels, x[:rows], *weights[:, 7:40]), whole[:rows, :, 7:40])


def test_cublas_matches_the_reference(kernels, reference, dtype, assert_close):
    from lockstep.kernels.cuda.kernels import CublasKernels

    x, weights = torch.randn(5, 256).to(dtype), (torch.randn(2, 1100, 256) / 32).to(dtype)
    assert_close(
        products(CublasKernels(kernels.device, dtype), x, *weights),
        products(reference, x, *weights),
    )

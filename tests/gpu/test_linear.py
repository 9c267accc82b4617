import pytest
import torch

from lockstep.kernels.harness import matmuls, rank_major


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
    assert_close(matmuls(kernels, x, *weights), matmuls(reference, x, *weights))


@pytest.mark.parametrize("inputs", [300, 1024, 1800])
def test_every_variant_gives_the_same_float32_sums(kernels_for, dtype, inputs):
    x, weights = torch.randn(140, inputs).to(dtype), torch.randn(290, inputs).to(dtype)

    def sums(kernels, rows, outputs):
        out = torch.empty(len(x[rows]), len(weights[outputs]), device=kernels.device)
        kernels.linear(x[rows].to(kernels.device), kernels.pack([weights[outputs]]), out)
        return out

    whole = sums(kernels_for(1, tma=True), slice(None), slice(None))  # one persistent program
    for kernels in (kernels_for(size, tma) for size in (1, 132) for tma in (True, False)):
        for count in (1, 17, 65):
            rows, outputs = (
                slice(5, 5 + count),
                slice(9, 280),
            )  # too many to split on one multiprocessor
            assert torch.equal(sums(kernels, rows, outputs), whole[rows, outputs])


def test_every_variant_gives_the_same_epilogues(kernels_for, dtype):
    x, weights = torch.randn(70, 1024).to(dtype), (torch.randn(2, 64, 1024) / 32).to(dtype)
    whole = matmuls(kernels_for(1, tma=True), x, *weights)
    for rows in (1, 20, 70):
        part = matmuls(kernels_for(132, tma=False), x[:rows], *weights[:, 7:40])
        assert torch.equal(part, whole[:rows, :, 7:40])


@pytest.mark.parametrize(("inputs", "ranks", "share"), [(640, 3, 256), (600, 2, 320), (70, 4, 32)])
def test_rank_major_inputs_give_the_same_sums(kernels, dtype, inputs, ranks, share):
    weights = kernels.pack([torch.randn(260, inputs).to(dtype)])
    for rows in (2, 20, 70):
        x = torch.randn(rows, inputs).to(kernels.device, dtype)
        sums = torch.zeros(2, rows, 260, device=kernels.device)
        kernels.add_linear(x, weights, sums[0])
        kernels.add_linear(rank_major(x, ranks, share), weights, sums[1])
        assert torch.equal(*sums)


def test_cublas_matches_the_reference(kernels, reference, dtype, assert_close):
    from lockstep.kernels.cuda.kernels import CublasKernels

    x, weights = torch.randn(5, 256).to(dtype), (torch.randn(2, 1100, 256) / 32).to(dtype)
    assert_close(
        matmuls(CublasKernels(kernels.device, dtype), x, *weights),
        matmuls(reference, x, *weights),
    )

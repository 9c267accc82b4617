from itertools import product

import pytest
import torch

from lockstep.kernels.cpu._native import instruction_sets
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.harness import matmuls

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 1, 1), (1, 64, 576), (5, 33, 7), (13, 47, 130), (29, 0, 8)]
)
def test_matches_the_reference(kernels, reference, dtype, rows, outputs, inputs):
    x = torch.randn(rows, inputs)
    weights = (torch.randn(2, outputs, inputs) * inputs**-0.5).to(dtype)
    torch.testing.assert_close(matmuls(kernels, x, *weights), matmuls(reference, x, *weights))


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_output_depends_only_on_its_row_and_its_weights(every_native_path, dtype):
    x, weights = torch.randn(140, 2100), (torch.randn(2, 70, 2100) / 40).to(dtype)
    whole = matmuls(every_native_path[0], x, *weights)
    for kernels in every_native_path:
        assert torch.equal(matmuls(kernels, x, *weights), whole)
        for rows in (1, 2, 3, 7, 11, 12, 13, 21):
            part = matmuls(kernels, x[5 : 5 + rows], *weights[:, 9:50])
            assert torch.equal(part, whole[5 : 5 + rows, :, 9:50])


@pytest.mark.parametrize("inputs", [1, 2, 131, 2100])
def test_bfloat16_products_are_plain_products_of_rounded_inputs(every_native_path, inputs):
    x, weights = torch.randn(140, inputs), (torch.randn(2, 70, inputs) / 40).bfloat16()
    whole = matmuls(every_native_path[0], x.bfloat16().float(), *weights)
    for name, threads in product(instruction_sets(), (1, 3)):
        kernels = CpuKernels(threads, name, rounds_inputs=True)
        for rows in (1, 2, 7, 11, 13, 140):
            part = matmuls(kernels, x[:rows], *weights[:, 9:50])
            assert torch.equal(part, whole[:rows, :, 9:50])


def test_bfloat16_products_agree_where_sums_would_be_subnormal():
    scales = 2.0 ** torch.arange(-135, -30, 3)[:, None]
    x, weights = torch.randn(35, 64) * scales, (torch.randn(2, 35, 64) * scales).bfloat16()
    first, *others = (
        matmuls(CpuKernels(1, name, rounds_inputs=True), x, *weights) for name in instruction_sets()
    )
    assert first[:, 0].count_nonzero() > 0
    assert all(torch.equal(first, other) for other in others)


def test_a_table_packed_for_bfloat16_products_gives_its_rows_back():
    table, out = torch.randn(70, 48).bfloat16(), torch.empty(70, 48)
    kernels = CpuKernels(2, rounds_inputs=True)
    kernels.embed(torch.arange(70, dtype=torch.int32), kernels.pack([table]), 0, out)
    assert torch.equal(out, table.float())


@pytest.mark.parametrize("outputs", [1, 33, 200, 577, 1000])
def test_few_rows_give_the_same_bits_however_panels_fall_into_bundles(outputs):
    x, weights = torch.randn(20, 40), torch.randn(2, outputs, 40).bfloat16()
    whole = matmuls(CpuKernels(1), x, *weights)
    for name, threads, rows in product(instruction_sets(), (1, 2, 5), range(1, 7)):
        assert torch.equal(matmuls(CpuKernels(threads, name), x[:rows], *weights), whole[:rows])


def test_the_gate_survives_extreme_inputs(kernels, reference):
    x = torch.tensor([[-1e4], [-90.0], [-20.0], [0.0], [20.0], [90.0], [1e4]])
    weights = torch.ones(2, 1, 1)
    torch.testing.assert_close(matmuls(kernels, x, *weights), matmuls(reference, x, *weights))


def test_a_recording_reads_what_its_tensors_hold_when_replayed(kernels):
    x, out, weights = torch.zeros(3, 8), torch.zeros(3, 8), kernels.pack([torch.eye(8)])
    replay = kernels.capture(lambda: kernels.add_linear(x, weights, out))
    x.normal_()
    replay()
    replay()
    assert torch.equal(out, 2 * x)


def test_wrong_shapes_and_types_are_refused(kernels):
    weights = kernels.pack([torch.eye(8)])
    with pytest.raises(ValueError, match="shapes differ"):
        kernels.linear(torch.zeros(1, 9), weights, torch.zeros(1, 8))
    with pytest.raises(ValueError, match="float32"):
        kernels.linear(torch.zeros(1, 8).half(), weights, torch.zeros(1, 8))

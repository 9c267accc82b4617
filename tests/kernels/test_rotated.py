"""W8A8 and W4A8: weights and inputs that are rotated in groups and rounded to bytes."""

import pytest
import torch

from lockstep.kernels.harness import expert_matmuls, matmuls
from lockstep.kernels.layout import W4A8, W8A8
from support.quantised import rows_of

each_scheme = pytest.mark.parametrize("scheme", [W8A8, W4A8], ids=lambda it: it.encoding)
ROTATION = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(32)] for j in range(32)])
INPUT_ERROR = 0.007  # a step is 1/41 of a normal group's deviation, and its error 0.29 steps


def error(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


def product(kernels, x, matrix):
    kernels.linear(x, kernels.pack([matrix]), out := torch.empty(len(x), len(matrix)))
    return out


@pytest.mark.parametrize(("scheme", "most"), [(W8A8, 0.0072), (W4A8, 0.074)])
def test_weights_are_rounded_closely_and_alike_on_every_path(every_native_path, scheme, most):
    """Plain rounding to 4 bits, with a scale and a zero for each group, is off by 0.078."""
    sizes = torch.logspace(-9, 6, 300)[:, None]
    weights = (torch.randn(300, 608) * sizes).bfloat16()
    first = every_native_path[0].quantise(weights, scheme)
    assert error(first.widened() / sizes, weights / sizes) < most
    for kernels in every_native_path:
        part = kernels.quantise(weights[133:140], scheme)
        assert torch.equal(part.codes, first.codes[133:140])
        assert torch.equal(part.scaling.scales, first.scaling.scales[133:140])


@each_scheme
def test_odd_rows_keep_their_meaning(kernels, scheme):
    weights = torch.randn(5, 100)
    weights[0], weights[1, :64], weights[2, 7], weights[3, 70] = 0, 0, torch.nan, 1000
    widened = kernels.quantise(weights, scheme).widened()
    assert widened[0].abs().max() < 1e-12 and widened[1, :64].abs().max() < 1e-12
    assert widened[2].isnan().all()
    assert widened[3, 70] == pytest.approx(1000, rel=0.01)


@each_scheme
def test_products_match_those_of_the_widened_weights(kernels, reference, scheme):
    for rows, outputs, inputs in [(1, 640, 576), (40, 33, 31), (13, 47, 130), (300, 64, 2100)]:
        x = torch.randn(rows, inputs)
        both = [kernels.quantise(torch.randn(outputs, inputs) / 9, scheme) for _ in range(2)]
        ours, theirs = matmuls(kernels, x, *both), matmuls(reference, x, *both)
        assert error(ours[:, :3], theirs[:, :3]) < 1.1 * INPUT_ERROR
        assert error(ours[:, 3], theirs[:, 3]) < 2 * INPUT_ERROR  # a product of two
    assert product(kernels, x, kernels.quantise(x[:0], scheme)).shape == (300, 0)


@each_scheme
def test_no_sum_overflows_though_inputs_and_weights_line_up(every_native_path, scheme):
    """Every size of support, from one rotated number to all, in both signs."""
    generator = torch.Generator().manual_seed(0)
    masks = torch.rand(2000, 32, generator=generator) < torch.rand(2000, 1, generator=generator)
    signs = torch.where(torch.arange(2000)[:, None] % 2 == 0, 1, torch.randn(2000, 32).sign())
    rows = (masks * signs * (1 + torch.rand(2000, 32) / 9)) @ ROTATION
    matrix = every_native_path[0].quantise(rows, scheme)
    x = torch.cat([rows, -rows])
    first, bound = (
        product(every_native_path[0], x, matrix),
        x.norm(dim=1)[:, None] * rows.norm(dim=1),
    )
    assert ((first - x @ matrix.widened().T).abs() <= 0.02 * bound + 1e-9).all()
    assert all(torch.equal(product(kernels, x, matrix), first) for kernels in every_native_path)


@each_scheme
def test_an_output_depends_only_on_its_row_and_its_weights(every_native_path, scheme):
    x = torch.randn(110, 2100) * torch.logspace(-25, 12, 110)[:, None]
    x[4, 2099], x[7] = torch.nan, 0
    weights = [every_native_path[0].quantise(torch.randn(70, 2100), scheme) for _ in range(2)]
    whole = matmuls(every_native_path[0], x, *weights)
    assert whole[4].isnan().all() and not whole[7, 0].any()
    for kernels in every_native_path:
        assert torch.equal(matmuls(kernels, x, *weights)[5:], whole[5:])
        for rows in (1, 2, 3, 6, 7, 12, 13):
            columns = [rows_of(each, slice(9, 50)) for each in weights]
            part = matmuls(kernels, x[60 : 60 + rows], *columns)
            assert torch.equal(part, whole[60 : 60 + rows, :, 9:50])


@each_scheme
def test_the_embedding_gives_the_widened_row_or_zeros(kernels, scheme):
    table = kernels.quantise(torch.randn(70, 150), scheme)
    tokens = torch.tensor([*range(100, 170), 99, 170], dtype=torch.int32)
    kernels.embed(tokens, kernels.pack([table]), 100, out := torch.full((72, 150), torch.nan))
    assert torch.equal(out, torch.cat([table.widened(), torch.zeros(2, 150)]))


@each_scheme
def test_each_expert_has_its_own_codes_and_scales(kernels, reference, scheme):
    x, experts = (
        torch.randn(30, 200),
        [kernels.quantise(torch.randn(40, 200), scheme) for _ in "abc"],
    )
    ours, theirs = (expert_matmuls(path, x, experts) for path in (kernels, reference))
    assert error(ours, theirs) < 2 * INPUT_ERROR

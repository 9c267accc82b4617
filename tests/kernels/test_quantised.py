import pytest
import torch

from lockstep.kernels.harness import expert_matmuls, matmuls
from support.quantised import FP4_SCHEMES, SCHEMES, random_matrix, rows_of

SHAPES = [(1, 1, 1), (1, 64, 576), (5, 33, 7), (13, 47, 130), (29, 0, 8)]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES + FP4_SCHEMES, ids=str)


def assert_close(ours, theirs):
    """Inputs of up to about 4 are rounded to 16 bits, and a row of weights has a norm below 1."""
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2 * 4 / 2**15)


@each_scheme
@pytest.mark.parametrize("shuffled", [False, True])
def test_products_match_those_of_the_widened_weights(kernels, reference, scheme, shuffled):
    for rows, outputs, inputs in SHAPES:
        x, order = torch.randn(rows, inputs), torch.randperm(inputs).int() if shuffled else None
        pairs = [random_matrix(scheme, outputs, inputs, order) for _ in range(2)]
        quantised, widened = zip(*pairs, strict=True)
        expected = matmuls(reference, x, *widened)
        torch.testing.assert_close(matmuls(reference, x, *quantised), expected)
        assert_close(matmuls(kernels, x, *quantised), expected)


@each_scheme
def test_an_output_depends_only_on_its_row_and_its_weights(every_native_path, scheme):
    x = torch.randn(110, 2100) * torch.logspace(-3, 3, 110)[:, None]
    x[4], x[7] = torch.nan, 0
    weights = [random_matrix(scheme, 70, 2100)[0] for _ in range(2)]
    whole = matmuls(every_native_path[0], x, *weights)
    assert whole[4].isnan().all()
    for kernels in every_native_path:
        assert torch.equal(matmuls(kernels, x, *weights)[5:], whole[5:])
        for rows in (1, 2, 3, 7, 12, 13):
            columns = [rows_of(each, slice(9, 50)) for each in weights]
            part = matmuls(kernels, x[5 : 5 + rows], *columns)
            assert torch.equal(part, whole[5 : 5 + rows, :, 9:50])


def test_the_largest_codes_and_inputs_do_not_overflow(kernels):
    matrix, _ = random_matrix(type(SCHEMES[0])("int8", 128), 32, 256)
    matrix.codes.fill_(255)
    x, out = torch.tensor([[3.0], [-3.0]]).repeat(1, 256), torch.empty(2, 32)
    kernels.linear(x, kernels.pack([matrix]), out)
    torch.testing.assert_close(out, x @ matrix.widened().T)


@each_scheme
def test_the_embedding_gives_the_widened_row_or_zeros(kernels, reference, scheme):
    table, widened = random_matrix(scheme, 70, 150)
    tokens = torch.tensor([*range(100, 170), 99, 170], dtype=torch.int32)
    for path in (kernels, reference):
        out = torch.full((len(tokens), 150), torch.nan)
        path.embed(tokens, path.pack([table]), 100, out)
        assert torch.equal(out, torch.cat([widened.float(), torch.zeros(2, 150)]))


@each_scheme
def test_each_expert_has_its_own_codes_scales_and_order(kernels, reference, scheme):
    x = torch.randn(9, 200)
    pairs = [random_matrix(scheme, 40, 200, torch.randperm(200).int()) for _ in range(3)]
    quantised, widened = zip(*pairs, strict=True)
    assert_close(expert_matmuls(kernels, x, quantised), expert_matmuls(reference, x, widened))

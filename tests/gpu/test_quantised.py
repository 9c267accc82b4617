"""Quantised weights and the int8 cache, on the Triton kernels."""

import pytest
import torch

from lockstep.kernels.harness import attend_in_chunks, expert_matmuls, matmuls
from lockstep.kernels.layout import Heads
from support.engines import driving, random_prompt, request
from support.quantised import FP4_SCHEMES, SCHEMES, random_matrix, rows_of

each_scheme = pytest.mark.parametrize("scheme", SCHEMES + FP4_SCHEMES, ids=str)


@each_scheme
def test_products_match_those_of_the_widened_weights(
    kernels, reference, dtype, assert_close, scheme
):
    for rows, outputs, inputs, shuffled in [(1, 40, 640, False), (17, 33, 150, True)]:
        x = torch.randn(rows, inputs).to(dtype)
        order = torch.randperm(inputs).int() if shuffled else None
        pairs = [random_matrix(scheme, outputs, inputs, order) for _ in range(2)]
        quantised, widened = zip(*pairs, strict=True)
        assert_close(matmuls(kernels, x, *quantised), matmuls(reference, x, *widened))


@each_scheme
def test_every_variant_gives_the_same_float32_sums(kernels_for, dtype, scheme):
    x, (matrix, _) = torch.randn(70, 600).to(dtype), random_matrix(scheme, 70, 600)

    def sums(kernels, rows, outputs):
        part = rows_of(matrix, outputs)
        out = torch.empty(len(x[rows]), len(part), device=kernels.device)
        kernels.linear(x[rows].to(kernels.device), kernels.pack([part]), out)
        return out

    whole = sums(kernels_for(1, tma=True), slice(None), slice(None))  # too large to split
    for count in (1, 17):
        rows, outputs = slice(5, 5 + count), slice(9, 50)
        assert torch.equal(sums(kernels_for(132, tma=False), rows, outputs), whole[rows, outputs])


@each_scheme
def test_the_embedding_gives_the_widened_row_or_zeros(kernels, dtype, scheme):
    table, widened = random_matrix(scheme, 3, 1100)
    tokens = torch.arange(99, 104, dtype=torch.int32, device=kernels.device)
    out = torch.full((5, 1100), torch.nan, dtype=dtype, device=kernels.device)
    kernels.embed(tokens, kernels.pack([table]), 100, out)
    assert torch.equal(out.cpu(), torch.nn.functional.pad(widened.float(), (0, 0, 1, 1)).to(dtype))


def test_each_expert_has_its_own_codes_scales_and_order(kernels, reference, dtype, assert_close):
    x = torch.randn(9, 200).to(dtype)
    pairs = [random_matrix(SCHEMES[1], 40, 200, torch.randperm(200).int()) for _ in range(3)]
    quantised, widened = zip(*pairs, strict=True)
    assert_close(expert_matmuls(kernels, x, quantised), expert_matmuls(reference, x, widened))


def test_cublas_leaves_quantised_weights_to_triton(kernels, dtype):
    from lockstep.kernels.cuda.kernels import CublasKernels

    x, (matrix, _) = torch.randn(2, 64).to(dtype), random_matrix(SCHEMES[0], 8, 64)
    inexact = CublasKernels(kernels.device, dtype)
    assert torch.equal(matmuls(inexact, x, matrix, matrix), matmuls(kernels, x, matrix, matrix))


def test_an_int8_cache_is_accurate_and_exact(kernels, reference, dtype, assert_close):
    heads = Heads(queries=3, key_values=2, size=80, group_size=2, group_offset=1)
    sequences = [torch.randn(length, heads.qkv_width).to(dtype) for length in (2, 19)]
    whole = attend_in_chunks(kernels, heads, sequences, 19, torch.int8)
    assert_close(whole, attend_in_chunks(reference, heads, sequences, 19, torch.int8))
    assert torch.equal(attend_in_chunks(kernels, heads, sequences[1:], 1, torch.int8), whole[2:])


def test_through_the_engine_chunks_and_ranks_change_no_bit(tiny_model, target):
    def scores(**settings):
        settings |= {"quantization": "int4", "kv_cache_dtype": "int8"}
        with driving(tiny_model, **settings) as driver:
            (output,) = driver.run(
                request(random_prompt(9, seed=1), max_tokens=0, prompt_logprobs=0)
            )
        return torch.tensor([token.logprob for token in output.prompt_tokens])

    alone = scores(**target.settings)
    ranks = 2 if target.device == "cpu" or torch.cuda.device_count() > 1 else 1
    cut = scores(max_num_batched_tokens=5, tensor_parallel_size=ranks, **target.settings)
    assert torch.equal(cut, alone)
    expected = scores(device="cpu", kernels="reference")  # the C++ kernels have other formats
    assert (alone - expected).abs().median() < 0.1  # quantising moves them by about 0.5

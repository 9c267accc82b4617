from dataclasses import replace
from itertools import cycle

import pytest
import torch

from lockstep.kernels.cpu._native import instruction_sets
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.harness import attend_in_chunks, attend_latent_in_chunks
from lockstep.kernels.interface import FP8_CACHE
from lockstep.kernels.layout import Heads

CACHE_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8, FP8_CACHE]
LAYOUTS = [
    Heads(queries=9, key_values=3, size=64, group_size=3),
    Heads(queries=4, key_values=2, size=64, group_size=3, group_offset=2),
    Heads(queries=2, key_values=2, size=100, group_size=1),
    Heads(queries=71, key_values=1, size=8, group_size=71),
    Heads(queries=0, key_values=0, size=64, group_size=3),
]


def ragged(heads):
    return [torch.randn(length, heads.qkv_width) for length in (1, 17, 64, 65, 150)]


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize("heads", LAYOUTS)
def test_matches_the_reference(kernels, reference, heads, cache_type):
    sequences = ragged(heads)
    torch.testing.assert_close(
        attend_in_chunks(kernels, heads, sequences, 50, cache_type),
        attend_in_chunks(reference, heads, sequences, 150, cache_type),
    )


@pytest.mark.parametrize("cache_type", [torch.float32, torch.int8])
@pytest.mark.parametrize("heads", LAYOUTS[:3])
def test_prefill_and_decode_give_the_same_bits(every_native_path, heads, cache_type):
    sequences = ragged(heads)
    whole = attend_in_chunks(every_native_path[0], heads, sequences, 150, cache_type)
    for kernels in every_native_path:
        for chunk in (1, 7, 64):
            assert torch.equal(
                attend_in_chunks(kernels, heads, sequences, chunk, cache_type), whole
            )
        last = attend_in_chunks(kernels, heads, sequences[-1:], 33, cache_type)
        assert torch.equal(last, whole[-150:])


@pytest.mark.parametrize("run", [1, 25, 75, 150])
@pytest.mark.parametrize("heads", [*LAYOUTS[1:3], replace(LAYOUTS[1], window=30)])
def test_tokens_that_see_ahead_match_the_reference_in_any_chunks(
    every_native_path, reference, heads, run
):
    sequences = ragged(heads)
    whole = attend_in_chunks(every_native_path[0], heads, sequences, 150, run=run)
    torch.testing.assert_close(whole, attend_in_chunks(reference, heads, sequences, 150, run=run))
    for kernels in every_native_path:
        assert torch.equal(attend_in_chunks(kernels, heads, sequences, run, run=run), whole)
    assert torch.equal(attend_in_chunks(kernels, heads, sequences, 7), whole) == (run == 1)


def in_bfloat16_on_every_path(heads, sequences):
    """The result, which all must share."""
    paths = [CpuKernels(2, name, rounds_inputs=True) for name in instruction_sets()]
    first, *others = (
        attend_in_chunks(kernels, heads, sequences, chunk, torch.bfloat16)
        for kernels in paths
        for chunk in (1, 7, 150)
    )
    assert all(torch.equal(first, other) for other in others)
    return first


@pytest.mark.parametrize("heads", [*LAYOUTS[:4], replace(LAYOUTS[1], window=51)])
def test_bfloat16_products_are_exact_and_err_less_than_a_bfloat16_cache(reference, heads):
    sequences = ragged(heads)
    wide, cached = (
        attend_in_chunks(reference, heads, sequences, 150, kind) for kind in CACHE_TYPES[:2]
    )
    rounded = in_bfloat16_on_every_path(heads, sequences)
    assert 0 < (rounded - cached).norm() < (cached - wide).norm()


@pytest.mark.parametrize("power", [-130, -70, -49, -30])
def test_bfloat16_products_agree_where_sums_would_be_subnormal(power):
    heads = Heads(queries=1, key_values=1, size=64, group_size=1)
    sequence = torch.randn(150, heads.qkv_width)
    sequence[:, :128] *= 6  # scores far apart, so that a later tile shrinks the sums a long way
    sequence[:64, 128:] *= 2.0**power
    sequence[64:, 128:] = 0
    assert in_bfloat16_on_every_path(heads, [sequence]).abs().max() < 2.0 ** (power + 3)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_bfloat16_products_keep_an_infinity_and_any_nan(instruction_set):
    heads = Heads(queries=1, key_values=1, size=16, group_size=1)
    sequence = torch.randn(4, heads.qkv_width)
    sequence[2, 32] = torch.inf
    sequence.view(torch.int32)[1, :16] = 0x7FFFE000
    kernels = CpuKernels(1, instruction_set, rounds_inputs=True)
    attended = attend_in_chunks(kernels, heads, [sequence], 1, torch.bfloat16)
    assert attended[1].isnan().all()
    assert attended[2, 0] == torch.inf


def test_an_int8_cache_keeps_a_value_to_half_a_step_at_any_scale(kernels):
    heads = Heads(queries=1, key_values=1, size=256, group_size=1)
    sequences = [torch.randn(1, heads.qkv_width) * scale for scale in (0, 1e-8, 1, 1e5)]
    values = torch.cat(sequences)[:, -256:]
    errors = attend_in_chunks(kernels, heads, sequences, 1, torch.int8) - values
    assert (errors.abs() <= 0.501 / 127 * values.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("cache_type", CACHE_TYPES[1:3])
def test_a_narrow_cache_rounds_as_pytorch_does(kernels, cache_type):
    heads = Heads(queries=1, key_values=1, size=256, group_size=1)
    sequences = [torch.randn(1, heads.qkv_width) * 10.0**power for power in range(-8, 5)]
    values = torch.cat(sequences)[:, -256:]
    attended = attend_in_chunks(kernels, heads, sequences, 1, cache_type)
    assert torch.equal(attended, values.to(cache_type).float())


@pytest.mark.parametrize("window", [None, 1, 50, 64])
def test_windows_and_alibi_are_accurate_and_exact(kernels, reference, window):
    heads = replace(LAYOUTS[1], window=window)
    sequences, slopes = ragged(heads), torch.rand(heads.queries) / 4
    whole = attend_in_chunks(kernels, heads, sequences, 150, slopes=slopes)
    torch.testing.assert_close(
        whole, attend_in_chunks(reference, heads, sequences, 150, slopes=slopes)
    )
    assert torch.equal(attend_in_chunks(kernels, heads, sequences, 1, slopes=slopes), whole)


@pytest.mark.parametrize("window", [None, 1, 20, 70])
def test_sinks_a_softcap_and_freed_blocks(every_native_path, reference, window):
    heads = replace(LAYOUTS[1], window=window, scale=0.3, softcap=2.5)
    sequences, sinks = ragged(heads), torch.tensor([-100, 0, 3, 100.0])
    expected = attend_in_chunks(reference, heads, sequences, 9, sinks=sinks)
    first, *others = (
        attend_in_chunks(kernels, heads, sequences, chunk, sinks=sinks)
        for kernels, chunk in zip(every_native_path, cycle([150, 1, 7, 33]))
    )
    torch.testing.assert_close(first, expected)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
@pytest.mark.parametrize(("count", "size", "rope"), [(20, 64, 16), (3, 40, 6)])
def test_latent_attention(every_native_path, reference, cache_type, count, size, rope):
    heads = Heads(count, 1, size, group_size=count, scale=0.1)
    sequences = [torch.randn(length, (count + 1) * (size + rope)) for length in (1, 17, 130)]
    expected = attend_latent_in_chunks(reference, heads, rope, sequences, 130, cache_type)
    first, *others = (
        attend_latent_in_chunks(kernels, heads, rope, sequences, chunk, cache_type)
        for kernels, chunk in zip(every_native_path, cycle([130, 1, 7, 33]))
    )
    # A norm's last bit may round a cached value the other way.
    assert (first - expected).abs().median() < 1e-6
    assert (first - expected).abs().max() < (1e-5 if cache_type == torch.float32 else 1e-2)
    assert all(torch.equal(first, other) for other in others)

from dataclasses import replace

import pytest
import torch

from lockstep.kernels.interface import Batch
from lockstep.kernels.layout import Heads, blocks_for
from support.attention import attend_in_chunks

GROUPED = Heads(queries=4, key_values=2, size=64, group_size=3, group_offset=2)


@pytest.mark.parametrize(
    "heads",
    [
        GROUPED,
        Heads(queries=2, key_values=2, size=80, group_size=1),
        Heads(queries=8, key_values=1, size=128, group_size=8, window=20),
        Heads(queries=2, key_values=1, size=256, group_size=2),
        Heads(queries=0, key_values=0, size=64, group_size=3),
    ],
    ids=str,
)
@pytest.mark.parametrize("alibi", [False, True])
def test_ragged_sequences_match_the_reference(
    kernels, reference, dtype, assert_close, heads, alibi
):
    sequences = [torch.randn(length, heads.qkv_width).to(dtype) for length in (1, 70, 17)]
    slopes = torch.rand(heads.queries) / 4 if alibi else None
    assert_close(
        attend_in_chunks(kernels, heads, sequences, 50, dtype, slopes),
        attend_in_chunks(reference, heads, sequences, 70, dtype, slopes),
    )


def test_a_group_wider_than_a_tile(kernels, reference, dtype, assert_close):
    heads = Heads(queries=71, key_values=1, size=64, group_size=71)
    sequences = [torch.randn(length, heads.qkv_width).to(dtype) for length in (5, 2)]
    assert_close(
        attend_in_chunks(kernels, heads, sequences, 3, dtype),
        attend_in_chunks(reference, heads, sequences, 5, dtype),
    )


def test_chunks_and_neighbours_change_no_bit(kernels, dtype):
    sequences = [torch.randn(length, GROUPED.qkv_width).to(dtype) for length in (3, 67)]
    whole = attend_in_chunks(kernels, GROUPED, sequences, 67, dtype)
    for chunk in (1, 23):
        assert torch.equal(
            attend_in_chunks(kernels, GROUPED, sequences[1:], chunk, dtype), whole[3:]
        )


@pytest.mark.parametrize("window", [None, 10, 600])
def test_split_decode_gives_the_bits_of_prefill(kernels, reference, dtype, assert_close, window):
    """Over three spans of keys, with queries on both sides of a span's edge. Sums stay float32."""
    heads, length = replace(GROUPED, window=window), 1035
    qkv, slopes = torch.randn(length, heads.qkv_width).to(dtype), torch.rand(heads.queries) / 200

    def attend(path, starts):
        def here(tensor):
            return tensor.to(path.device, copy=True)

        # Random keys stand in for rotated ones, so only the cache's layout differs between paths.
        entries = torch.zeros(16 * blocks_for(length), 2, heads.key_values, heads.size, dtype=dtype)
        entries[:length] = qkv[:, heads.queries * heads.size :].view(length, 2, -1, heads.size)
        cache = entries.unflatten(0, (-1, 16))
        cache = cache if path is reference else cache.permute(0, 3, 2, 1, 4).contiguous()
        positions = torch.arange(1018, length, dtype=torch.int32)
        table = torch.arange(blocks_for(length), dtype=torch.int32)[None]
        hint = starts and here(positions.new_tensor(starts))
        batch = Batch(here(positions * 0), here(positions), here(table), hint)
        out = here(torch.empty(17, heads.queries * heads.size))
        path.attend(here(qkv[1018:]), heads, batch, here(cache), out, here(slopes))
        return out

    prefilled = attend(kernels, starts=[0, 17])
    assert_close(prefilled, attend(reference, starts=None))
    assert torch.equal(attend(kernels, starts=None), prefilled)

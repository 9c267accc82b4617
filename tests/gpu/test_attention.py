from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch

from lockstep.kernels.harness import attend_in_chunks, attend_latent_in_chunks
from lockstep.kernels.interface import FP8_CACHE
from lockstep.kernels.layout import Heads, blocks_for
from lockstep.kernels.operands import Batch
from lockstep.kernels.reference import ReferenceKernels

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


@pytest.mark.parametrize("window", [None, 30])
def test_tokens_that_see_ahead_match_the_reference_and_others_keep_their_bits(
    kernels, reference, dtype, assert_close, window
):
    heads = replace(GROUPED, window=window)
    sequences = [torch.randn(length, heads.qkv_width).to(dtype) for length in (3, 90)]
    attend = partial(attend_in_chunks, heads=heads, sequences=sequences, cache_type=dtype)
    ahead = attend(kernels, chunk=45, run=45)
    assert_close(ahead, attend(reference, chunk=90, run=45))
    assert torch.equal(attend(kernels, chunk=90, run=45), ahead)
    assert torch.equal(attend(kernels, chunk=90, run=1), attend(kernels, chunk=45))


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


def attend_to_one_cache(path, heads, qkv, slopes, chunks, mixed=True, padding=0):
    """Each chunk is a range of the positions of `qkv`, in a slot of its own. Sums stay float32."""

    def here(tensor):
        return tensor.to(path.device, copy=True)

    # Random keys stand in for rotated ones, so only the cache's layout differs between paths.
    blocks = blocks_for(len(qkv))
    entries = qkv.new_zeros(16 * blocks, 2, heads.key_values, heads.size)
    entries[: len(qkv)] = qkv[:, heads.queries * heads.size :].view(len(qkv), 2, -1, heads.size)
    cache = entries.unflatten(0, (-1, 16))
    if not isinstance(path, ReferenceKernels):
        cache = cache.permute(0, 3, 2, 1, 4).contiguous()
    places = [(slot, position) for slot, chunk in enumerate(chunks) for position in chunk]
    slots, positions = torch.tensor(places + [(0, 0)] * padding, dtype=torch.int32).T.contiguous()
    starts = slots.new_tensor([0, *accumulate(map(len, chunks))] + [len(places)] * padding)
    tables = torch.arange(blocks, dtype=torch.int32).repeat(len(chunks), 1)
    batch = Batch(here(slots), here(positions), here(tables), here(starts) if mixed else None)
    batch = path.plan_attention(heads, batch)
    out = here(torch.empty(len(slots), heads.queries * heads.size))
    path.attend(here(qkv[positions]), heads, batch, here(cache), out, here(slopes))
    return out[: len(places)], batch.plan


@pytest.mark.parametrize("window", [None, 10, 600])
def test_split_decode_gives_the_bits_of_prefill(kernels, reference, dtype, assert_close, window):
    """Over three spans of keys, with queries on both sides of a span's edge."""
    heads = replace(GROUPED, window=window)
    qkv, slopes = torch.randn(1035, heads.qkv_width).to(dtype), torch.rand(heads.queries) / 200
    attend = partial(attend_to_one_cache, heads=heads, qkv=qkv, slopes=slopes)

    prefilled, plan = attend(kernels, chunks=[range(970, 1035)])
    assert plan.split_tokens[-1] == 0
    assert_close(prefilled, attend(reference, chunks=[range(970, 1035)])[0])
    for chunk, mixed in (range(1005, 1035), True), (range(1022, 1026), False):
        split, plan = attend(kernels, chunks=[chunk], mixed=mixed)
        assert plan.split_tokens[-1] == len(chunk)
        assert torch.equal(split, prefilled[chunk.start - 970 : chunk.stop - 970])


@pytest.mark.parametrize("mixed", [True, False])
def test_what_the_workspace_cannot_hold_is_attended_whole(kernels_for, dtype, mixed, monkeypatch):
    qkv, slopes = torch.randn(520, GROUPED.qkv_width).to(dtype), torch.zeros(GROUPED.queries)
    chunks = [range(at, at + 1) for at in (3, 515, 519, 9)]
    attend = partial(attend_to_one_cache, heads=GROUPED, qkv=qkv, slopes=slopes, chunks=chunks)
    roomy, _ = attend(kernels_for(4, tma=True), mixed=mixed)

    four_slots = 4 * GROUPED.queries * (GROUPED.size + 4)
    monkeypatch.setattr("lockstep.kernels.cuda.attention._WORKSPACE_FLOATS", four_slots)
    cramped, plan = attend(kernels_for(4, tma=True), mixed=mixed, padding=2)
    assert plan.split_tokens.diff()[:4].tolist() == [1, 1, 0, 0]
    assert torch.equal(cramped, roomy)


def planned(kernels, pasts, counts):
    """For Llama 3 8B, limited to 131,072 tokens: each sequence's split items, and its tiles."""
    positions = [
        past + at for past, count in zip(pasts, counts, strict=True) for at in range(count)
    ]
    positions = torch.tensor(positions, dtype=torch.int32, device=kernels.device)
    starts = positions.new_tensor([0, *accumulate(counts)]) if max(counts) > 1 else None
    batch = Batch(positions, positions, positions.new_empty(1, 8192), starts)
    plan = kernels.plan_attention(Heads(32, 8, 128, 4), batch).plan
    return plan.split_items.diff().tolist(), plan.prefill_tiles.diff().tolist()


@pytest.mark.parametrize("sequences", [1, 48, 49, 64, 256, 1000])
@pytest.mark.parametrize("prompt", [0, 65, 4000])
def test_decoding_is_split_by_real_lengths_whatever_the_limit_and_the_mix(
    kernels, sequences, prompt
):
    items, tiles = planned(kernels, [32_767] + [600] * sequences, [1] * sequences + [prompt or 1])
    assert items == [64] + [2] * (sequences - 1) + [0 if prompt else 2]
    assert tiles == [0] * sequences + [-(-prompt // 16)]


def test_a_short_chunk_is_split_too_unless_it_would_take_the_workspace_from_decoding(kernels):
    assert planned(kernels, [32_000, 130_000, 5000], [9, 64, 1]) == ([63, 0, 10], [0, 4, 0])


@pytest.mark.parametrize("size", [64, 512])
def test_sinks_a_softcap_and_freed_blocks(kernels, reference, dtype, assert_close, size):
    heads = replace(GROUPED, size=size, window=20, scale=0.1, softcap=2.5)
    sequences = [torch.randn(length, heads.qkv_width).to(dtype) for length in (3, 67)]
    sinks = torch.tensor([-100, 0, 3, 100.0])
    whole, chunked, expected = (
        attend_in_chunks(path, heads, sequences, chunk, dtype, sinks=sinks)
        for path, chunk in ((kernels, 67), (kernels, 33), (reference, 67))
    )
    assert_close(whole, expected)
    assert torch.equal(whole, chunked)


def test_an_fp8_cache_rounds_as_pytorch_does(kernels, reference, dtype, assert_close):
    heads = Heads(
        queries=1, key_values=1, size=64, group_size=1, window=1
    )  # so it gives the values
    sequences = [(torch.randn(20, heads.qkv_width) * torch.logspace(-5, 0, 64).repeat(3)).to(dtype)]
    ours, theirs = (
        attend_in_chunks(it, heads, sequences, 20, FP8_CACHE) for it in (kernels, reference)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("size", "rope", "is_8_bit"), [(512, 64, False), (40, 6, True)])
def test_latent_attention(kernels, reference, dtype, assert_close, size, rope, is_8_bit):
    heads, cache_type = Heads(5, 1, size, 5, scale=0.05), torch.int8 if is_8_bit else dtype
    sequences = [torch.randn(length, 6 * (size + rope)).to(dtype) for length in (3, 67)]
    whole, chunked, expected = (
        attend_latent_in_chunks(path, heads, rope, sequences, chunk, cache_type)
        for path, chunk in ((kernels, 67), (kernels, 33), (reference, 67))
    )
    assert_close(whole, expected)
    assert torch.equal(whole, chunked)

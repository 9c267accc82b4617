"""Feeds sequences to the attention kernels in any order of chunks."""

from dataclasses import replace
from itertools import accumulate

import torch

from lockstep.engine.model.rope import Rope
from lockstep.kernels.interface import Batch
from lockstep.kernels.layout import blocks_for


def attend_in_chunks(kernels, heads, sequences, chunk, cache_type=torch.float32, slopes=None):
    """Each step takes `chunk` more tokens of every sequence. Unwritten cache holds NaN."""
    device, longest = kernels.device, max(map(len, sequences))
    blocks = len(sequences) * blocks_for(longest)
    shape = (blocks, *kernels.cache_block_shape(heads, cache_type))
    cache = torch.empty(shape, dtype=cache_type, device=device)
    cache.view(torch.int8).fill_(-1)  # a NaN, in every type of float
    tables = torch.randperm(blocks, dtype=torch.int32).view(len(sequences), -1).to(device)
    rotations = torch.from_numpy(Rope().rotations(heads.size, longest)).to(device)
    results = [torch.empty(len(each), heads.queries * heads.size) for each in sequences]

    for start in range(0, longest, chunk):
        places = [
            (seat, position)
            for seat, sequence in enumerate(sequences)
            for position in range(start, min(start + chunk, len(sequence)))
        ]
        qkv = torch.stack([sequences[seat][position] for seat, position in places]).to(device)
        batch = Batch(*torch.tensor(places, dtype=torch.int32).T.contiguous().to(device), tables)
        if chunk > 1:
            counts = batch.seats.unique_consecutive(return_counts=True)[1].tolist()
            batch = replace(batch, starts=batch.seats.new_tensor([0, *accumulate(counts)]))
        out = qkv.new_empty(len(places), heads.queries * heads.size)
        kernels.rope_and_cache(qkv, rotations, heads, batch, cache)
        kernels.attend(
            qkv, heads, batch, cache, out, slopes if slopes is None else slopes.to(device)
        )
        for (seat, position), row in zip(places, out.cpu(), strict=True):
            results[seat][position] = row
    return torch.cat(results)

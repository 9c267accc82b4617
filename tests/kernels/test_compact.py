"""A compact matrix must give the very bits that its plain form gives."""

from itertools import product

import pytest
import torch

from lockstep.kernels.cpu._native import instruction_sets
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.operands import Routing


@pytest.fixture(params=list(product(instruction_sets(), (False, True))), ids=str)
def kernels(request):
    return CpuKernels(3, *request.param)


def with_outliers(outputs, inputs):
    """Some are scattered, and others crowd into a panel's first and last blocks."""
    weights = torch.randn(outputs, inputs) / 40
    odd = torch.tensor([0.0, -0.0, 1e-12, -3e-9, 700.0, -9e4])
    scattered = torch.randperm(weights.numel())[: weights.numel() // 400]
    weights.view(-1)[scattered] = odd[torch.arange(len(scattered)) % len(odd)]
    weights[:3, :2], weights[-2:, -3:] = odd.view(3, 2), odd.view(2, 3)
    return weights.bfloat16()


def multiplied(kernels, x, matrix):
    out = torch.empty(len(x), matrix.outputs)
    kernels.linear(x, matrix, out)
    return out.view(torch.int32)


def looked_up(kernels, table, inputs):
    out = torch.empty(table.outputs, inputs)
    kernels.embed(torch.arange(table.outputs, dtype=torch.int32), table, 0, out)
    return out


@pytest.mark.parametrize(("outputs", "inputs"), [(33, 260), (577, 100), (70, 1540)])
def test_products_keep_every_bit(kernels, outputs, inputs):
    plain = kernels.pack([with_outliers(outputs, inputs)])
    compact = kernels.compact(plain)
    assert len(compact.patches) > 2 * len(compact.data)
    assert compact.data.nbytes + compact.patches.nbytes < 0.78 * plain.data.nbytes
    for rows in (*range(1, 14), 37, 300):
        x = torch.randn(rows, inputs)
        assert torch.equal(multiplied(kernels, x, compact), multiplied(kernels, x, plain))


def test_every_bit_pattern_comes_back():
    """Each is put once among ordinary weights, so nearly all become patches."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    table = torch.ones(len(patterns) // 8, 2400, dtype=torch.bfloat16)
    table[:, 7::301] = patterns[torch.randperm(len(patterns))].view(-1, 8)
    kernels = CpuKernels(2)
    compact = kernels.compact(kernels.pack([table]))
    assert len(compact.patches) > 50_000
    found = looked_up(kernels, compact, 2400)
    torch.testing.assert_close(found, table.float(), rtol=0, atol=0, equal_nan=True)


def test_a_table_gives_its_rows_back(kernels):
    table = with_outliers(70, 200)
    compact = kernels.compact(kernels.pack([table]))
    assert compact.patches is not None
    assert torch.equal(looked_up(kernels, compact, 200), table.float())


def test_each_expert_finds_its_own_patches(kernels):
    experts = (kernels.pack_gated(with_outliers(40, 200), with_outliers(40, 200)) for _ in range(3))
    plain = kernels.pack_experts(experts, 3)
    compact = kernels.compact(plain)
    assert compact.patches is not None
    for rows in (1, 5, 400):
        x, chosen = torch.randn(rows, 200), torch.arange(2 * rows).view(-1, 2) % 3
        routing, outs = Routing(chosen.int(), torch.ones(rows, 2)), torch.empty(2, 2 * rows, 40)
        for matrix, out in zip((plain, compact), outs, strict=True):
            kernels.expert_linear(x, matrix, routing, out, "silu", gated=True)
        assert torch.equal(*outs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.randn(40, 64) * 2.0 ** torch.randint(-40, 40, (40, 64))).bfloat16(),
        lambda: torch.randn(40, 66).bfloat16(),
        lambda: torch.randn(40, 64).half(),
        lambda: torch.randn(0, 64).bfloat16(),
    ],
    ids=["every magnitude", "part of a block", "float16", "no outputs"],
)
def test_what_would_not_gain_stays_plain(kernels, make):
    plain = kernels.pack([make()])
    assert kernels.compact(plain) is plain

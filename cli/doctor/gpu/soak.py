"""The third stage: kernels at full size, many times over. A race shows as bits that vary."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lockstep.cli.doctor.gpu.kernels import ENCODINGS, kernels_of, random_weights, require_close
from lockstep.cli.doctor.gpu.sizes import Checks, Sizes, require
from lockstep.kernels import harness
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import Heads, blocks_for
from lockstep.kernels.operands import Batch, Routing

_HEADS = Heads(queries=32, key_values=8, size=128, group_size=4)


def run(sizes: Sizes) -> Checks:
    kernels = kernels_of(sizes)
    for encoding in ENCODINGS:
        yield f"matmul, {encoding}", partial(_matmul, sizes, kernels, encoding)
    yield "experts", partial(_experts, sizes, kernels)
    yield "attention", partial(_attention, sizes, kernels)
    yield "sampling", partial(_sampling, sizes, kernels)


def _matmul(sizes: Sizes, kernels: Kernels, encoding: str) -> float:
    (outputs, inputs), dtype = sizes.soak_shape, kernels.activation_type
    x = torch.randn(max(sizes.soak_rows), inputs, device=kernels.device).to(dtype)
    weights = random_weights(encoding, outputs, inputs, x)
    matrix = kernels.pack([weights])
    sums = _repeat_by_rows(sizes, lambda rows, out: kernels.linear(x[:rows], matrix, out), x.device)
    widened = weights if isinstance(weights, Tensor) else weights.widened()
    return require_close(sums, x.float() @ widened.float().T, dtype)


def _experts(sizes: Sizes, kernels: Kernels) -> None:
    """Few enough of them that the rows reach every tile."""
    (outputs, inputs), count = sizes.soak_shape, 8
    x = torch.randn(max(sizes.soak_rows), inputs, device=kernels.device).to(kernels.activation_type)
    experts = (kernels.pack([random_weights("16-bit", outputs, inputs, x)]) for _ in range(count))
    stack = kernels.pack_experts(experts, count)
    weights, chosen = torch.rand(len(x), count, device=x.device).topk(1)

    def multiply(rows: int, out: Tensor) -> None:
        routing = kernels.group_by_expert(Routing(chosen[:rows].int(), weights[:rows]), count)
        kernels.expert_linear(x[:rows], stack, routing, out)

    _repeat_by_rows(sizes, multiply, x.device)


def _attention(sizes: Sizes, kernels: Kernels) -> None:
    """One prompt, beside as many sequences that decode over its keys as it has blocks."""
    device, dtype, blocks = kernels.device, kernels.activation_type, blocks_for(sizes.tokens)
    prompt = torch.arange(sizes.tokens, dtype=torch.int32, device=device)
    positions = torch.cat([prompt, prompt[::16]])
    slots = torch.cat([prompt * 0, 1 + prompt[:blocks]])
    starts = positions.new_tensor([0, *range(sizes.tokens, len(positions) + 1)])
    tables = torch.randperm(blocks, dtype=torch.int32, device=device).repeat(1 + blocks, 1)
    batch = kernels.plan_attention(_HEADS, Batch(slots, positions, tables, starts))
    qkv = torch.randn(sizes.tokens, _HEADS.qkv_width, device=device).to(dtype)[positions]
    cache = torch.randn(blocks, *kernels.cache_block_shape(_HEADS), device=device).to(dtype)
    out = qkv.new_empty(len(qkv), _HEADS.queries * _HEADS.size)
    _repeat(sizes, partial(kernels.attend, qkv, _HEADS, batch, cache, out), out, "a mixed step")
    prefilled, decoded = out[: sizes.tokens : 16], out[sizes.tokens :]
    require(torch.equal(decoded, prefilled), "decoding gives other bits than prefill")


def _sampling(sizes: Sizes, kernels: Kernels) -> None:
    logits, table = harness.mixed_settings(sizes.crowds[0], sizes.vocabulary)
    logits, table = logits.to(kernels.device), harness.moved(table, kernels.device)
    slots = torch.arange(len(logits), dtype=torch.int32, device=kernels.device)
    out = torch.empty_like(slots)
    _repeat(sizes, partial(kernels.sample, logits, slots, slots, table, out), out, "a batch")


def _repeat_by_rows(
    sizes: Sizes, multiply: Callable[[int, Tensor], None], device: torch.device
) -> Tensor:
    """Returns the sums for the most rows. They stay float32, so no rounding hides a difference."""
    results = []
    for rows in sorted(sizes.soak_rows, reverse=True):
        results.append(out := torch.empty(rows, sizes.soak_shape[0], device=device))
        _repeat(sizes, partial(multiply, rows, out), out, f"{rows} row(s)")
        is_same = torch.equal(out, results[0][:rows])
        require(is_same, f"{rows} row(s) get other bits than they do among {len(results[0])}")
    return results[0]


def _repeat(sizes: Sizes, operation: Callable[[], None], out: Tensor, what: str) -> None:
    """Nothing waits for the device in between, so that launches follow as closely as in a step."""
    operation()
    first, varied = out.clone(), out.new_zeros((), dtype=torch.int32)
    for _ in range(sizes.soak_repeats):
        out.zero_()
        operation()
        varied += (out != first).any()
    require(not varied, f"{what}: {int(varied)} of {sizes.soak_repeats} repeats gave other bits")

"""Adapters on the Triton kernels."""

from dataclasses import replace

import pytest
import torch

from lockstep.engine.checkpoint.peft import Adapter, Factors
from lockstep.engine.checkpoint.peft_config import PeftConfig
from lockstep.engine.loading.lora import AdapterSlots, Place
from lockstep.kernels.operands import Routing

INPUTS, OUTPUTS, EXPERTS = 72, 40, 3


def adapted_products(kernels, dtype, x, slots_of_rows, max_rank=40):
    """Every epilogue, and experts, under an adapter of rank 33, a DoRA of one part, and none."""
    draws = torch.Generator().manual_seed(0)

    def random(*shape):
        return (torch.randn(shape, generator=draws) / shape[-1] ** 0.5).to(dtype)

    def places(*names):
        return [Place(name, (OUTPUTS, INPUTS)) for name in names]

    slots, device = AdapterSlots.empty(kernels, 2, max_rank), kernels.device
    gate, up, bias = (
        random(OUTPUTS, INPUTS),
        random(OUTPUTS, INPUTS),
        random(2 * OUTPUTS).float().to(device),
    )
    fused, gated = (
        slots.added_to(replace(each, bias=bias), [places("0", "1")])
        for each in (kernels.pack([gate, up]), kernels.pack_gated(gate, up))
    )
    experts = (
        replace(kernels.pack([it]), bias=bias[n : n + OUTPUTS])
        for n, it in enumerate([gate, up, -up])
    )
    stack = slots.added_to(kernels.pack_experts(experts, EXPERTS), [places(name) for name in "012"])
    for slot, (names, rank) in enumerate([("012", 33), ("1", 3)]):
        modules = {
            name: Factors(name, random(rank, INPUTS), random(OUTPUTS, rank), 0.5) for name in names
        }
        scales = {"1": torch.linspace(0.5, 1.5, OUTPUTS)} if slot else {}
        slots.fill(slot, Adapter(PeftConfig(r=rank, lora_alpha=1), modules, dora_scales=scales))

    x = x.to(device, kernels.activation_type)
    if slots_of_rows is not None:
        kernels = kernels.with_adapters(
            torch.tensor(slots_of_rows, dtype=torch.int32, device=device)
        )
    stored, added, gates, by_expert = (x.new_ones(len(x), n * OUTPUTS) for n in (2, 2, 1, 2))
    kernels.linear(x, fused, stored, "gelu")
    kernels.add_linear(x, fused, added)
    kernels.gated_linear(x, gated, gates)
    chosen = (x[:, :2] > 0).int() * torch.tensor([1, 2], dtype=torch.int32, device=device)
    routing = kernels.group_by_expert(Routing(chosen, chosen), EXPERTS)
    kernels.expert_linear(x, stack, routing, by_expert.view(-1, OUTPUTS))
    return torch.cat([stored, added, gates, by_expert], dim=1).cpu()


@pytest.mark.parametrize("rows", [5, 70])
def test_adapters_match_the_reference_and_ignore_other_rows(kernels, reference, dtype, rows):
    x, slots = torch.randn(rows, INPUTS).to(dtype), [row % 3 - 1 for row in range(rows)]
    together, rounding = adapted_products(kernels, dtype, x, slots), 4 * torch.finfo(dtype).eps
    expected = adapted_products(reference, dtype, x, slots)
    torch.testing.assert_close(together.float(), expected, rtol=rounding, atol=rounding)
    for row in 1, 2:
        alone = adapted_products(kernels, dtype, x[row, None], [slots[row]], max_rank=64)
        assert torch.equal(alone[0], together[row])
    assert torch.equal(adapted_products(kernels, dtype, x, None)[::3], together[::3])

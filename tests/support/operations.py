"""Calls operations on any kernel path, with inputs and results on the CPU."""

import torch

from lockstep.kernels.interface import Routing, SamplingTable


def products(kernels, x, first, second):
    """All three epilogues, side by side in one buffer, which makes every output strided."""
    x, count = x.to(kernels.device), len(first)
    out = x.new_ones(len(x), 4 * count)
    kernels.linear(x, kernels.pack([first, second]), out[:, : 2 * count])
    kernels.add_linear(x, kernels.pack([first]), out[:, 2 * count : 3 * count])
    kernels.gated_linear(x, kernels.pack_gated(first, second), out[:, 3 * count :])
    return out.view(len(x), 4, count).cpu()


def expert_products(kernels, x, experts):
    """Each row meets two of the experts, which gate themselves."""
    x, chosen = x.to(kernels.device), torch.arange(2 * len(x)).view(-1, 2) % len(experts)
    stack = kernels.pack_experts((kernels.pack_gated(each, each) for each in experts), len(experts))
    routing = Routing(chosen.int().to(x.device), torch.ones(chosen.shape, device=x.device))
    out = x.new_empty(chosen.numel(), len(experts[0]))
    kernels.expert_linear(x, stack, routing, out, "silu")
    return out.cpu()


def table_of(seats, positions=64, **columns):
    table = SamplingTable.allocate(seats, positions, torch.device("cpu"))
    neutral = {"temperature": 1, "top_p": 1, "repetition_penalty": 1}
    for name, values in (neutral | {"noise_key": torch.arange(seats) - 3} | columns).items():
        getattr(table, name)[:] = values
    return table


def moved(table, device):
    return SamplingTable(*(column.to(device) for column in vars(table).values()))


def mixed_settings(rows, vocabulary):
    """Logits, a quarter of them full of ties, and a table with every kind of setting."""

    def any_of(*values):
        return torch.tensor(values)[torch.randint(len(values), (rows,))]

    logits = torch.randn(rows, vocabulary) * 3
    logits[: rows // 4].round_()
    return logits, table_of(
        rows,
        temperature=any_of(0, 1e-30, 0.3, 1, 2, 1000),
        top_k=any_of(-1, 0, 1, 5, 40, 5000),
        top_p=any_of(0, 0.1, 0.8, 0.99, 1),
        min_p=any_of(0, 0, 0.05, 1),
    )


def draw(kernels, logits, table, position=5):
    device = kernels.device
    seats = torch.arange(len(logits), dtype=torch.int32, device=device)
    positions, tokens = torch.full_like(seats, position), torch.empty_like(seats)
    kernels.sample(logits.to(device), seats, positions, moved(table, device), tokens)
    return tokens.cpu()

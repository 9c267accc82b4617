import pytest
import torch

from lockstep.kernels.harness import expert_matmuls, route
from lockstep.kernels.operands import Router, Routing


@pytest.mark.parametrize(("experts", "choices"), [(1, 1), (8, 2), (60, 60), (512, 10)])
def test_routing_matches_the_reference(kernels, reference, experts, choices):
    scores = torch.randn(6, experts)
    scores[:3].round_()  # ties
    (ours, weights), (theirs, expected) = (
        route(each, scores, choices) for each in (kernels, reference)
    )
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(weights, expected)


def test_scores_that_are_not_finite_still_choose_real_experts(kernels):
    scores = torch.tensor([[torch.nan] * 5, [torch.nan, -torch.inf, 1, torch.inf, 0]])
    assert route(kernels, scores, 2)[0].tolist() == [[0, 1], [2, 3]]


@pytest.mark.parametrize(("tokens", "tile_rows"), [(1, 16), (300, 16), (900, 64)])
def test_rows_are_sorted_by_expert_into_tiles_that_all_hold_one(kernels, tokens, tile_rows):
    chosen = (torch.rand(tokens, 512) * torch.arange(512)).topk(10).indices.int()
    groups = kernels.group_by_expert(Routing(chosen.to(kernels.device), None), 512).groups
    rows, row_offsets, tile_offsets = (each.cpu() for each in groups)
    counts = chosen.flatten().bincount(minlength=512)
    assert sorted(rows.tolist()) == list(range(10 * tokens))
    assert torch.equal(chosen.flatten()[rows], chosen.flatten().sort().values)
    assert row_offsets.tolist() == [0, *counts.cumsum(0).tolist()]
    assert tile_offsets.tolist() == [0, *(-(-counts // tile_rows)).cumsum(0).tolist()]


@pytest.mark.parametrize(("experts", "tokens"), [(3, 100), (3, 40), (512, 6)])
def test_products_match_the_reference_and_ignore_other_rows(
    kernels, reference, dtype, assert_close, experts, tokens
):
    x, weights = torch.randn(tokens, 640).to(dtype), (torch.randn(experts, 24, 640) / 26).to(dtype)
    chosen = torch.rand(tokens, experts).topk(2).indices
    together = expert_matmuls(kernels, x, weights, chosen)
    assert_close(together, expert_matmuls(reference, x, weights, chosen))
    assert torch.equal(expert_matmuls(kernels, x[3:4], weights, chosen[3:4]), together[6:8])


@pytest.mark.parametrize(
    "router",
    [
        Router(renormalises=False),
        Router(scales=torch.linspace(1, 2, 24)),
        Router(is_sigmoid=True, renormalises=False, bias=torch.linspace(1, -1, 24)),
        Router(is_sigmoid=True, bias=torch.linspace(-2, -1, 24), groups=4, chosen_groups=2),
        Router(is_sigmoid=True, groups=3, chosen_groups=1),
    ],
)
def test_each_kind_of_router_matches_the_reference(kernels, reference, router):
    scores = torch.randn(12, 24)
    scores[0] = 0  # ties
    torch.testing.assert_close(*(route(path, scores, 5, router) for path in (kernels, reference)))
    chosen, _ = route(kernels, scores * torch.nan, 5, router)
    assert all(len(set(row) & set(range(24))) == 5 for row in chosen.tolist())


def test_a_rank_with_some_whole_experts_gives_their_bits_and_zeros_for_the_rest(kernels, dtype):
    x, weights = torch.randn(9, 64).to(dtype), (torch.randn(5, 24, 64) / 8).to(dtype)
    chosen = torch.rand(9, 5).topk(2).indices
    is_held = ((chosen >= 1) & (chosen < 3)).view(-1, 1)

    def products(held):
        stack = kernels.pack_experts((kernels.pack([weights[it]]) for it in held), len(held))
        routing = kernels.keep_experts(Routing(chosen.int().to(kernels.device), None), held)
        out = torch.ones(18, 24, dtype=dtype, device=kernels.device)
        routing = kernels.group_by_expert(routing, len(held))
        kernels.expert_linear(x.to(kernels.device), stack, routing, out)
        return out.cpu()

    assert torch.equal(products(range(1, 3)), products(range(5)) * is_held)

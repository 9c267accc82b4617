import pytest
import torch

from lockstep.kernels.harness import expert_matmuls, route
from lockstep.kernels.operands import Router


@pytest.mark.parametrize(("experts", "choices"), [(1, 1), (8, 2), (60, 60), (512, 10)])
def test_routing_and_products_match_the_reference(kernels, reference, experts, choices):
    scores, x, weights = (
        torch.randn(9, experts),
        torch.randn(9, 40),
        torch.randn(experts, 5, 40) / 6,
    )
    scores[:3].round_()  # ties
    chosen, shares = route(kernels, scores, choices)
    torch.testing.assert_close((chosen, shares), route(reference, scores, choices))
    torch.testing.assert_close(
        *(expert_matmuls(path, x, weights, chosen) for path in (kernels, reference))
    )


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

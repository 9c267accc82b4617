import pytest
import torch

from lockstep.kernels.harness import expert_matmuls, route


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

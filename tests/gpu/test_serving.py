"""`lockstep serve` through the Triton kernels, sampler included."""

import pytest

pytestmark = pytest.mark.triton  # not `gpu`, which must run without Ray

REQUEST = {"max_tokens": 3, "seed": 1, "top_k": 40, "top_p": 0.9, "logprobs": 0, "ignore_eos": True}
PROMPT = [1, 300, 310, 320]


def test_it_serves_the_tokens_of_the_reference_kernels(tiny_model, interpreter):
    from support.engines import driving, request
    from support.servers import serving

    with serving(tiny_model, "--kernels", "triton", "--dtype", "float16") as server:
        served = server.complete(PROMPT, return_token_ids=True, **REQUEST).choices[0]
        assert "Triton, torch.float16, on the interpreter" in server.log
    with driving(tiny_model, kernels="reference", dtype="float16") as driver:
        (expected,) = driver.run(request(PROMPT, **REQUEST))
    assert served.token_ids == [token.id for token in expected.tokens]
    assert served.logprobs.token_logprobs == pytest.approx(
        [token.logprob for token in expected.tokens], abs=0.02
    )

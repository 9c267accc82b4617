"""Log-probabilities against transformers.

Two float32 implementations differ by their rounding, so neither is the truth. The tolerance is
therefore measured: it is a small multiple of the distance between transformers in float32 and
transformers in float64, on the same tokens.
"""

from functools import lru_cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.engines import driving, ids, random_prompt, request
from support.models import (
    edit_json,
    oracle_logprobs,
    tokenizer_in,
    write_tiny_llama,
)

# A single chain of sums rounds a few times worse than the blocked sums of a BLAS.
ROUNDING_MULTIPLE = 8

PASSAGE = (
    "\nThe lighthouse keeper climbed the stairs at dusk, as she had for thirty years. "
    "def area(radius):\n    return 3.14159 * radius ** 2\n"
    "Paris is the capital of France; 東京 is the capital of Japan. 12 + 30 = 42. "
) * 4


@lru_cache(1)
def oracles(folder, tokens):
    """In float32 and in float64. Kernels that agree on the tokens share one run of each."""
    return [oracle_logprobs(folder, tokens, dtype) for dtype in (torch.float32, torch.float64)]


def worst_error(folder, prompt, **settings):
    """Ours against transformers in float32, and that against float64, over the top 20 of each."""
    with driving(folder, **settings) as driver:
        (output,) = driver.run(
            request(
                prompt,
                max_tokens=24,
                temperature=0,
                ignore_eos=True,
                logprobs=20,
                prompt_logprobs=20,
            )
        )
    tokens = output.prompt_tokens + output.tokens
    asked = torch.tensor([[each.id for each in (token, *token.alternatives)] for token in tokens])
    ours = torch.tensor(
        [[each.logprob for each in (token, *token.alternatives)] for token in tokens]
    )
    single, double = (
        each.gather(1, asked) for each in oracles(folder, (*prompt, *ids(output)[:-1]))
    )
    return (ours - single).abs().max(), (single - double).abs().max()


@pytest.mark.parametrize("kernels", ["auto", pytest.param("reference", marks=pytest.mark.cluster)])
def test_the_real_model_matches_transformers(real_model, kernels):
    error, rounding = worst_error(
        real_model, tokenizer_in(real_model).encode(PASSAGE), kernels=kernels
    )
    print(f"error {error:.1e}, float32 rounding {rounding:.1e}")
    assert error <= ROUNDING_MULTIPLE * rounding < 2e-3


@pytest.mark.parametrize(
    "variant",
    [
        {"dtype": torch.float32, "tie_word_embeddings": True},
        {"dtype": torch.float16, "shard_size": "100KB"},
        {"num_key_value_heads": 6, "head_dim": 48},
        {"num_key_value_heads": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
    ],
    ids=str,
)
def test_llama_variants_match_transformers(tmp_path, variant):
    error, rounding = worst_error(write_tiny_llama(tmp_path, **variant), random_prompt(150, seed=1))
    assert error <= ROUNDING_MULTIPLE * rounding


def test_the_old_spelling_of_rope_means_the_same(tmp_path):
    folder = write_tiny_llama(
        tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    )

    def reply():
        with driving(folder) as driver:
            return driver.run(request(random_prompt(40, seed=1), max_tokens=8, seed=0, logprobs=0))[
                0
            ].tokens

    new = reply()
    old = {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 500}
    edit_json(folder / "config.json", rope_parameters=None, **old)
    assert reply() == new


def test_greedy_decoding_with_a_repetition_penalty_matches_generate(tiny_model):
    prompt = random_prompt(80, seed=1)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    padding = list(range(tokenizer_in(tiny_model).token_count, model.config.vocab_size))
    theirs = model.generate(
        torch.tensor([prompt]), max_new_tokens=40, repetition_penalty=1.3, suppress_tokens=padding
    )
    with driving(tiny_model) as driver:
        plain, ours = (
            driver.tokens(prompt, max_tokens=40, temperature=0, repetition_penalty=penalty)
            for penalty in (1, 1.3)
        )
    assert plain != ours == theirs[0, len(prompt) :].tolist()


@pytest.mark.parametrize("shared_memory", [True, False])
def test_all_reduce_without_exactness_is_still_accurate(tiny_model, shared_memory):
    settings = {"exact": False, "tensor_parallel_size": 3, "shared_memory": shared_memory}
    error, rounding = worst_error(tiny_model, random_prompt(150, seed=1), **settings)
    assert error <= ROUNDING_MULTIPLE * rounding

"""Rope's settings, against the tables that transformers makes from the same config."""

import copy
import random

import numpy as np
import pytest
from pydantic import ValidationError
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from lockstep.engine.errors import StartupError
from lockstep.engine.families.falcon import Falcon
from lockstep.engine.families.llama import Llama
from support.engines import driving, random_prompt, request
from support.families import SIZES
from support.models import oracle_logprobs, write_tiny_llama

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CHOICES = {
    "factor": [None, 1.0, 2.5, 32.0],
    "truncate": [True, False],
    "beta_fast": [None, 8.0],
    "beta_slow": [None, 0.5],
    "attention_factor": [None, 0.9],
    "attn_factor": [0.878],
    "mscale": [None, 0.707],
    "mscale_all_dim": [0.0, 1.0],
    "extrapolation_factor": [1.0],
    "rope_theta": [500.0, 1e6],
}


def spec_of(family=Llama, **keys):
    return family.model_validate(SIZES | {"model_type": "any"} | keys).spec()


def assert_matches_transformers(**keys):
    theirs = LlamaRotaryEmbedding(LlamaConfig(**SIZES | copy.deepcopy(keys)))
    spec = spec_of(**keys)
    angles = np.outer(np.arange(256), theirs.inv_freq.double())
    expected = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * theirs.attention_scaling
    assert (
        np.abs(spec.attention[0].rope.rotations(spec.attention[0].head_size, 256) - expected).max()
        < 1e-4
    ), keys


def test_any_mixture_of_yarn_s_keys_matches_transformers():
    for seed in range(200):
        draw = random.Random(seed)
        keys = {key: draw.choice(CHOICES[key]) for key in draw.sample(sorted(CHOICES), 5)}
        assert_matches_transformers(rope_scaling=YARN | keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_scaling": {}, "rope_parameters": YARN | {"rope_theta": 500.0}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 128},
        {"rope_scaling": LLAMA_3, "original_max_position_embeddings": 128},
        {"rope_scaling": LLAMA_3 | {"high_freq_factor": 1.0}},
    ],
    ids=str,
)
def test_each_spelling_matches_transformers(keys):
    assert_matches_transformers(**keys)


def test_scaling_added_to_a_newer_config_keeps_its_theta():
    assert (
        spec_of(rope_parameters={"rope_theta": 1e6}, rope_scaling=YARN).attention[0].rope.rope_theta
        == 1e6
    )


@pytest.mark.parametrize(
    ("scaling", "named"),
    [
        ({"type": "linear"}, "needs a factor"),
        (YARN | {"extrapolation_factor": 0.5}, "extrapolation_factor"),
        ({"type": "dynamic", "factor": 1.0, "alpha": 1000}, "alpha"),
    ],
)
def test_settings_that_cannot_be_followed_are_named(scaling, named):
    with pytest.raises(ValidationError, match=named):
        spec_of(rope_scaling=scaling)


@pytest.mark.parametrize("family", [Llama, Falcon])
@pytest.mark.parametrize(
    ("scaling", "lengths"),
    [
        ({"type": "yarn", "factor": 4}, (1024, 1024)),
        (YARN | {"factor": 8}, (512, 512)),
        ({"type": "linear", "factor": 4}, (256, 1024)),
        ({"type": "linear", "factor": 4, "original_max_position_embeddings": 64}, (256, 256)),
        ({"type": "dynamic", "factor": 4}, (256, 256)),
        (LLAMA_3 | {"factor": 32}, (256, 256)),
    ],
    ids=str,
)
def test_the_default_context_and_the_longest(family, scaling, lengths):
    spec = spec_of(family, rope_scaling=scaling)
    assert (spec.context_length, spec.longest_context) == lengths


def test_linear_scaling_serves_the_positions_that_it_adds_and_no_more(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0}
    write_tiny_llama(tmp_path, max_position_embeddings=32, rope_parameters=rope)
    prompt = random_prompt(120, seed=1, vocabulary=360)
    with driving(tmp_path, max_model_len=128) as driver:
        (output,) = driver.run(request(prompt, max_tokens=0, prompt_logprobs=0))
    expected = oracle_logprobs(tmp_path, prompt)[range(119), prompt[1:]].tolist()
    assert [token.logprob for token in output.prompt_tokens] == pytest.approx(expected, abs=1e-4)
    with (
        pytest.raises(StartupError, match="trained for 128"),
        driving(tmp_path, max_model_len=129),
    ):
        pass

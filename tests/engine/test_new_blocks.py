"""A kind of block, and an operation, that exist only here and only in PyTorch."""

from dataclasses import dataclass

import pytest
import torch
from transformers import AutoModelForCausalLM

from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.llama import Llama
from lockstep.engine.model.layers.mlp import MLP
from lockstep.engine.model.layers.registry import BLOCKS
from lockstep.kernels.fallback import fallback
from lockstep.kernels.interface import Kernels
from support.engines import driving, random_prompt, request

PROMPT = random_prompt(70, seed=1, vocabulary=360)


def mixed(x):
    """It has a sum and a transcendental function, whose bits PyTorch varies with the shape."""
    turn = torch.linspace(-1, 1, x.shape[-1]).outer(torch.linspace(0, 1, x.shape[-1])).cos()
    return torch.nn.functional.silu(x @ turn / 50) + x


@fallback("x", "out")
def mix(self, x, out):
    out.copy_(mixed(x))


@dataclass(frozen=True, kw_only=True)
class MixingSpec(MLPSpec):
    pass


class MixingMLP(MLP):
    def forward(self, step, cache):
        step.kernels.mix(step.normed, step.normed)
        return super().forward(step, cache)


@pytest.fixture(autouse=True)
def in_the_second_layer(monkeypatch):
    def feed_forward(self, layer):
        return (MixingSpec(**vars(self.mlp())) if layer else self.mlp(),)

    monkeypatch.setattr(Kernels, "mix", mix, raising=False)
    monkeypatch.setattr(Llama, "feed_forward", feed_forward)
    monkeypatch.setitem(BLOCKS, MixingSpec, MixingMLP)


def probes():
    settings = {"max_tokens": 12, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    return [request(PROMPT[:length], seed=length, **settings) for length in (70, 33, 2)]


def bits(outputs):
    return [output.prompt_tokens + output.tokens for output in outputs]


def test_it_is_right_and_exact_before_any_back_end_has_it(tiny_model):
    with driving(tiny_model) as driver:
        assert driver.engine.executor.runner.is_eager
        alone = bits(driver.run(each)[0] for each in probes())
    for settings in ({}, {"max_num_batched_tokens": 7, "kernels": "portable", "threads": 3}):
        with driving(tiny_model, **settings) as driver:
            assert bits(driver.run(*probes())) == alone

    oracle = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    oracle.model.layers[1].mlp.register_forward_pre_hook(lambda _, inputs: mixed(*inputs))
    with torch.inference_mode():
        expected = oracle(torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(69), PROMPT[1:]]
    assert [token.logprob for token in alone[0][:69]] == pytest.approx(expected.tolist(), abs=1e-4)

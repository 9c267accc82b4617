"""Nothing but the request and its seed changes a bit of its reply.

A tiny model tries each setting alone, so that a failure names it. The real one tries them mixed.
"""

from dataclasses import replace

import pytest

from lockstep.engine.request import Request
from lockstep.kernels.cpu._native import instruction_sets
from support.engines import driving, ids, random_prompt, request
from support.models import tokenizer_in, write_tiny_llama

STORY = "Once upon a time, in a harbour town at the edge of a cold grey sea, there lived a " * 3
SETTINGS = [
    {"temperature": 0},
    {"seed": 7, "temperature": 0.9, "top_p": 0.9, "top_k": 50, "frequency_penalty": 0.4},
    {"seed": 0, "repetition_penalty": 1.2, "min_p": 0.02, "prompt_logprobs": 3},
]
OLDER_VECTORS = instruction_sets()[1:-1] or ["auto"]  # neither the default nor the portable


def bits(outputs):
    assert not any(output.error for output in outputs)
    return [(output.prompt_tokens, output.tokens) for output in outputs]


class Baseline:
    """Three requests, and the bits that a model gives each of them alone, with no prefix cache."""

    def __init__(self, model, prompt):
        self.model, self.prompt = model, prompt
        with driving(model, enable_prefix_caching=False) as driver:
            self.bits = bits([driver.run(probe)[0] for probe in self.probes()])

    def probes(self):
        common = {"max_tokens": 40, "ignore_eos": True, "logprobs": 5}
        return [request(self.prompt, **common, **each) for each in SETTINGS]

    def require_same(self, **settings):
        with driving(self.model, **settings) as driver:
            assert bits(driver.run(*self.probes())) == self.bits
            assert driver.engine.load.preemptions > 0 or "kv_cache_tokens" not in settings


@pytest.fixture(scope="module")
def real(real_model):
    return Baseline(real_model, tokenizer_in(real_model).encode(STORY))


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return Baseline(tiny_model, random_prompt(60, seed=1))


def neighbours():
    return [
        request(random_prompt(5 + 37 * n, seed=n), max_tokens=9 * n + 1, top_k=n, logprobs=n)
        for n in range(7)
    ]


def test_in_a_mixed_batch_with_a_cold_cache_and_then_a_warm_one(real):
    with driving(real.model) as driver:
        crowd = neighbours()
        cold = driver.run(*crowd[:3], *real.probes(), *crowd[3:])[3:6]
        warm = driver.run(*real.probes())
    assert (cold[0].cached_tokens, warm[0].cached_tokens) == (0, 48)
    assert bits(cold) == bits(warm) == real.bits


@pytest.mark.parametrize(
    "settings",
    [
        *({"max_num_batched_tokens": tokens} for tokens in (1, 7, 33)),
        *({"threads": threads} for threads in (1, 2, 3)),
        *({"tensor_parallel_size": size} for size in (2, 3)),
        *({"kernels": name} for name in instruction_sets()[1:]),
        {"tensor_parallel_size": 2, "shared_memory": False},
        {"max_num_seqs": 2},
        {"kv_cache_tokens": 208},
        {"enforce_eager": True},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_whatever_one_setting_is(tiny, settings):
    tiny.require_same(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"threads": 3, "max_num_batched_tokens": 7, "kv_cache_tokens": 208, "dtype": "float32"},
        {"tensor_parallel_size": 3, "max_num_batched_tokens": 33, "kernels": OLDER_VECTORS[0]},
        {"max_num_seqs": 2, "enforce_eager": True, "kernels": OLDER_VECTORS[-1]},
    ],
    ids=str,
)
def test_whatever_mixture_of_settings(real, settings):
    real.require_same(**settings)


def test_with_prompt_lookup(real):
    with driving(real.model, prompt_lookup=True) as driver:
        assert bits([driver.run(probe)[0] for probe in real.probes()]) == real.bits
        assert driver.engine.load.accepted_tokens > 0


def test_when_long_steps_are_planned_ahead_as_on_a_gpu(tiny, monkeypatch):
    monkeypatch.setattr("lockstep.engine.core.loop._MOST_ROWS_IN_A_QUICK_CPU_STEP", 10**6)
    tiny.require_same(kv_cache_tokens=208, max_num_batched_tokens=33)


def test_when_resumed_from_its_own_tokens(real):
    replies = [tokens for _, tokens in real.bits]
    resumed = [
        replace(probe, generated=[token.id for token in tokens[:21]])
        for probe, tokens in zip(real.probes(), replies, strict=True)
    ]
    with driving(real.model) as driver:
        assert [output.tokens for output in driver.run(*resumed)] == [t[21:] for t in replies]


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
def test_with_more_ranks_than_a_model_has_work_for(tmp_path, dtype):
    folder = write_tiny_llama(
        tmp_path, hidden_size=48, num_attention_heads=2, num_key_value_heads=1
    )
    replies = []
    for size, shared in ((1, True), (3, True), (3, False)):
        with driving(
            folder, tensor_parallel_size=size, shared_memory=shared, dtype=dtype
        ) as driver:
            probe = request(
                random_prompt(70, seed=1), max_tokens=20, seed=1, logprobs=5, prompt_logprobs=1
            )
            replies.append(bits(driver.run(probe)))
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize(
    ("narrowing", "ranks"),
    [
        ({"quantization": "int8", "kv_cache_dtype": "int8"}, 3),
        ({"quantization": "int4", "kv_cache_dtype": "int8"}, 2),
        ({"dtype": "bfloat16"}, 2),
        ({"quantization": "int8", "dtype": "bfloat16"}, 2),
    ],
    ids=str,
)
def test_with_narrower_weights_products_and_cache(tiny_model, narrowing, ranks):
    prompt = random_prompt(70, seed=1)

    def replies(crowd=(), **settings):
        probes = [
            request(prompt, max_tokens=30, ignore_eos=True, logprobs=5, **each) for each in SETTINGS
        ]
        probes.append(request(prompt, max_tokens=30, seed=0, logprobs=5, allowed_token_ids=[8, 9]))
        with driving(tiny_model, **narrowing, **settings) as driver:
            outputs = driver.run(*crowd, *probes)[len(crowd) :]
            assert driver.engine.load.preemptions > 0 or "kv_cache_tokens" not in settings
            assert driver.engine.load.accepted_tokens > 0 or "prompt_lookup" not in settings
            return bits(outputs)

    alone = replies(max_num_seqs=1, enable_prefix_caching=False)
    assert replies(neighbours()) == alone
    assert replies(max_num_batched_tokens=7, kernels="portable", threads=3) == alone
    assert replies(kv_cache_tokens=208, enforce_eager=True) == alone
    assert replies(tensor_parallel_size=ranks, prompt_lookup=True, max_num_seqs=2) == alone


def test_but_other_seeds_and_other_choices_differ(tiny_model):
    unseeded = [request([5], max_tokens=12, ignore_eos=True) for _ in range(5)]
    choices = [Request([5], unseeded[0].params, choice) for choice in range(1, 5)]
    with driving(tiny_model) as driver:
        assert len({tuple(ids(output)) for output in driver.run(*unseeded, *choices)}) == 9

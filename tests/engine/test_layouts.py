"""Stages, whole experts, host memory and prefill replicas: none changes a bit."""

import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.cli.bench.gpu.shapes import SHAPES
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.disaggregation.fetcher import Fetcher
from lockstep.engine.disaggregation.prefiller import Prefiller
from lockstep.engine.errors import StartupError, UnavailableError
from lockstep.engine.families.llama import Llama
from lockstep.engine.families.stages import cut_into_stages, most_stages, shards_of
from lockstep.engine.request import RemotePrefill
from lockstep.engine.worker.kv_transfer import KVTransfers
from support.engines import driving, random_prompt, request, search
from support.families import yuan
from support.lines import write_line
from support.prefillers import prefill_process

PROMPT = random_prompt(150, seed=1, vocabulary=360)
SMALL = {"max_model_len": 256}
SCORED = {"max_tokens": 12, "ignore_eos": True, "logprobs": 1, "seed": 1}
CACHES = ["olmo2", "gemma4_text", "gpt_oss", "qwen3_next", "nemotron_h/latent", "deepseek_v3"]


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """Gives a line's folder, and what one rank makes of the traffic."""
    written = {}

    def get(name, **changes):
        if name not in written:
            write_line(name, folder := tmp_path_factory.mktemp("line"), **changes)
            with driving(folder, enable_prefix_caching=False, **SMALL) as driver:
                written[name] = folder, bits(driver, traffic())
        return written[name]

    return get


def traffic():
    sampled = [request(PROMPT[:length], **SCORED) for length in (150, 97, 33, 1)]
    scored = request(PROMPT[5:60], prompt_logprobs=0, **SCORED)
    return [*sampled, scored, *search(PROMPT[:40], 2, max_tokens=6, logprobs=0)]


def bits(driver, requests):
    outputs = driver.run(*requests)
    assert [output.error for output in outputs] == [None] * len(outputs)
    return [(output.prompt_tokens, output.tokens) for output in outputs]


@pytest.mark.parametrize(
    ("name", "size", "stages", "settings"),
    [
        ("gpt2", 1, 2, {}),
        ("gpt_neox", 2, 2, {"shared_memory": False}),
        ("gemma3_text", 2, 2, {"kv_cache_tokens": 256, "max_num_batched_tokens": 21}),
        ("qwen3_next", 1, 3, {"kv_cache_tokens": 256, "max_num_batched_tokens": 21}),
        ("nemotron_h/latent", 3, 1, {"enable_expert_parallel": True}),
        ("gpt_oss", 3, 1, {"enable_expert_parallel": True, "shared_memory": False}),
        ("deepseek_v3", 2, 2, {"enable_expert_parallel": True}),
        ("granitemoe", 6, 1, {"enable_expert_parallel": True}),  # one rank has no expert
    ],
)
def test_any_layout_gives_one_rank_s_bits(line, name, size, stages, settings):
    folder, alone = line(name)
    layout = {"tensor_parallel_size": size, "pipeline_parallel_size": stages}
    with driving(folder, **layout, **settings, **SMALL) as driver:
        assert bits(driver, traffic()) == alone


def test_seven_stages_give_one_rank_s_bits(line):
    folder, alone = line("granite", num_hidden_layers=7)
    with driving(folder, pipeline_parallel_size=7, **SMALL) as driver:
        assert bits(driver, traffic()) == alone
    with pytest.raises(StartupError, match="--pp is 8, but the model has 7 layers: at most --pp 7"):
        driving(folder, pipeline_parallel_size=8).__enter__()


def test_stages_pass_on_the_embeddings_and_do_not_part_layers_that_share_a_cache(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 3
    write_line("gemma4_text", tmp_path, num_hidden_layers=6, layer_types=kinds)
    spec = Checkpoint.open(tmp_path).spec
    assert most_stages(spec) == 3
    with pytest.raises(StartupError, match="share a cache must stay together: at most --pp 3"):
        cut_into_stages(spec, 4)
    results = []
    for stages in 1, 3:
        with driving(tmp_path, pipeline_parallel_size=stages, **SMALL) as driver:
            results.append(bits(driver, traffic()))
    assert results[0] == results[1]


@pytest.mark.parametrize("count", [1, 2, 3, 7, 80])
def test_stages_are_even_and_have_each_weight_once(count):
    spec = Llama(**SHAPES["70b"]).spec()
    stages = cut_into_stages(spec, count)
    assert len(stages) == count and all(a.stop == b.start for a, b in pairwise(stages))
    assert sum(map(spec.parameters, shards_of(spec, 1, count))) == spec.parameters()
    layers = [len(spec.layers_of(shard)) for shard in shards_of(spec, 1, count)]
    assert layers[0] == min(layers) >= max(layers) - 2  # the last stage also has the head


def test_a_tensor_that_no_stage_reads_is_refused(tmp_path):
    write_line("olmo2", tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"model.layers.1.extra.weight": torch.ones(3)}, path)
    with pytest.raises(StartupError, match=r"no place for 1 of .*layers\.1\.extra"):
        driving(tmp_path, pipeline_parallel_size=2).__enter__()


def test_the_loss_of_a_stage_stops_the_engine(line, forked_followers):
    with driving(line("gpt2")[0], pipeline_parallel_size=2, **SMALL) as driver:
        driver.tokens(PROMPT[:3], max_tokens=2)
        os.kill(forked_followers.pids[0], signal.SIGKILL)
        assert isinstance(driver.run(request(PROMPT))[0].error, UnavailableError)


@pytest.mark.parametrize("name", CACHES)
def test_a_prefix_comes_back_from_host_memory(line, name):
    folder, alone = line(name)
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2} if name == "olmo2" else {}
    with driving(folder, kv_cache_tokens=256, kv_offloading_size=0.02, **SMALL, **layout) as driver:
        reported = {}
        driver.engine.watch_cache(reported.__setitem__)
        driver.run(traffic()[0])
        own = list(reported)
        for seed in range(2, 12):
            driver.tokens(random_prompt(200, seed, 360), max_tokens=1)
        assert all(map(reported.get, own))  # so routing still knows of it
        (again,) = driver.run(traffic()[0])
        assert (again.tokens, again.cached_tokens >= 128) == (alone[0][1], True)
        assert driver.engine.load.restored_tokens >= 128
        assert bits(driver, traffic()) == alone


def test_more_host_memory_than_there_is_is_refused(tiny_model):
    with pytest.raises(StartupError, match=r"--kv-offloading-size gives each rank 60000\.0 GiB"):
        driving(tiny_model, kv_offloading_size=60_000).__enter__()


@contextmanager
def decoding(folder, **settings):
    with driving(folder, **SMALL | settings) as driver:
        Fetcher(driver.leader, driver.engine)
        yield driver


def remote(requests, endpoint, threshold=32):
    source = RemotePrefill(endpoint.host, endpoint.port, endpoint.key, threshold)
    return [replace(each, prefill=source) for each in requests]


@contextmanager
def prefilling(folder, **settings):
    """In this process, so it can have only one rank."""
    with driving(folder, **SMALL | settings) as driver:
        prefiller = Prefiller(driver.leader, driver.engine, "127.0.0.1")
        yield prefiller.endpoint
        prefiller.close()


@pytest.mark.parametrize("name", CACHES)
def test_blocks_from_one_rank_serve_several(line, name):
    (folder, alone), size = line(name), 2 if name == "olmo2" else 3
    with prefilling(folder) as endpoint, decoding(folder, tensor_parallel_size=size) as driver:
        for length in 97, 150:  # the second needs only what follows the first
            (output,) = driver.run(*remote([request(PROMPT[:length], **SCORED)], endpoint))
            assert output.tokens == alone[length == 97][1]
            assert length - 32 < output.cached_tokens == driver.engine.load.transferred_tokens
        assert bits(driver, remote(traffic(), endpoint)) == alone
        assert driver.engine.load.failed_transfers == 0


@pytest.mark.parametrize(("name", "cache"), [("qwen3_next", "auto"), ("gpt_oss", "int8")])
def test_blocks_pass_between_any_two_layouts(line, name, cache):
    folder, settings = line(name)[0], SMALL | {"kv_cache_dtype": cache}
    with (
        prefill_process(folder, tensor_parallel_size=3, **settings) as (endpoint, _),
        decoding(folder, tensor_parallel_size=2, pipeline_parallel_size=2, **settings) as driver,
    ):
        fetched = bits(driver, remote(traffic(), endpoint))
        assert driver.engine.load.transferred_tokens >= 128
        driver.engine.call(driver.engine.reset_prefix_cache)
        assert bits(driver, traffic()) == fetched


def test_yuan_s_filter_state_is_sent_too(tmp_path):
    yuan(tmp_path)
    with prefilling(tmp_path) as endpoint, decoding(tmp_path, tensor_parallel_size=2) as driver:
        (fetched,) = driver.run(*remote(traffic()[:1], endpoint))
        driver.engine.call(driver.engine.reset_prefix_cache)
        assert (fetched.cached_tokens, fetched.tokens) == (144, driver.run(traffic()[0])[0].tokens)


@pytest.mark.parametrize("fault", ["gone", "frozen", "wrong key", "receiving", "other weights"])
def test_the_decoder_computes_a_prompt_that_it_cannot_fetch(line, fault, monkeypatch):
    folder, alone = line("olmo2")
    with prefill_process(folder, **SMALL) as (endpoint, pid), decoding(folder) as driver:
        if fault in ("gone", "frozen"):
            os.kill(pid, signal.SIGKILL if fault == "gone" else signal.SIGSTOP)
        elif fault == "wrong key":
            endpoint = replace(endpoint, key=b"x" * 32)
        elif fault == "receiving":
            monkeypatch.setattr(KVTransfers, "_exchange", lambda *_: 1 / 0)
        else:
            driver.engine.replace_weights(None, "newer", ())
        (output,) = driver.run(*remote(traffic()[:1], endpoint))
        assert (output.tokens, output.cached_tokens) == (alone[0][1], 0)
        assert driver.engine.load.failed_transfers == 1


def test_prompts_that_do_not_all_fit_are_each_fetched_when_there_is_room(line):
    folder = line("olmo2")[0]
    prompts = [request(random_prompt(150, n, 360), **SCORED | {"max_tokens": 90}) for n in range(4)]
    with prefilling(folder) as endpoint, decoding(folder, kv_cache_tokens=256) as driver:
        outputs = driver.run(*remote(prompts, endpoint))
    assert [output.cached_tokens for output in outputs] == [144] * 4


def test_a_request_that_is_being_fetched_is_in_hand_for_a_pause(line):
    folder = line("olmo2")[0]
    with prefill_process(folder, **SMALL) as (endpoint, pid), decoding(folder) as driver:
        os.kill(pid, signal.SIGSTOP)
        driver.engine.submit(asked := remote(traffic()[:1], endpoint))
        assert driver.engine.call(driver.engine.requests) == asked
        driver.engine.call(lambda: driver.engine.set_pause("abort"))
        outputs = iter(lambda: driver.deliveries.get(timeout=10), None)
        assert next(filter(None, outputs))[0].finish_reason == "abort"

"""New weights in a running engine give a fresh start's bits, and bad ones change nothing."""

import ctypes
import pickle
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from lockstep.engine.devices.device import Device
from lockstep.engine.distributed.trainer_group import join_trainer_group, unique_id_in
from lockstep.engine.errors import StartupError
from lockstep.engine.runtime_state import RuntimeState, Snapshot
from lockstep.engine.weight_transfer import InitInfo, UpdateInfo
from support.adapters import write_adapter
from support.engines import driving, ids, random_prompt, request
from support.lines import random_line, write_line
from support.models import edit_json, trained_copy, write_tiny_llama

PROMPT = random_prompt(50, seed=1, vocabulary=300)
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    return trained_copy(tiny_model, tmp_path_factory.mktemp("trained") / "model")


def updatable(model, **settings):
    return driving(model, enable_weight_updates=True, **settings)


def probe(**settings):
    return request(
        PROMPT, **{"max_tokens": 10, "seed": 1, "logprobs": 2, "ignore_eos": True} | settings
    )


def bits(driver, adapter=None):
    digest = driver.updates.serving.adapters[adapter] if adapter else ""
    (output,) = driver.run(replace(probe(), adapter=digest))
    assert output.error is None
    return output.tokens


def update(driver, folder, state=None):
    snapshot = driver.updates.read_weights(str(folder))
    driver.updates.check_weights(snapshot)
    state = state or RuntimeState()
    state = state.with_weights(snapshot, driver.updates.serving.weight_version)
    driver.updates.apply(state)
    return state


@pytest.mark.parametrize(
    "settings",
    [{}, {"tensor_parallel_size": 2, "quantization": "int8"}, {"pipeline_parallel_size": 2}],
    ids=str,
)
def test_afterwards_the_bits_and_the_version_are_a_fresh_start_s(
    tiny_model, trained, tmp_path, settings
):
    write_adapter(tiny_model, tmp_path, use_dora=True)
    settings = settings | {"enable_lora": True, "lora_modules": {"dora": str(tmp_path)}}
    with updatable(trained, **settings) as fresh:
        expected = bits(fresh), bits(fresh, "dora"), fresh.updates.serving.weight_version
    with updatable(tiny_model, **settings) as driver:
        before = bits(driver), bits(driver, "dora")
        update(driver, trained)
        assert (
            bits(driver),
            bits(driver, "dora"),
            driver.updates.serving.weight_version,
        ) == expected
        update(driver, tiny_model)
        assert (bits(driver), bits(driver, "dora")) == before != expected[:2]


@pytest.fixture(scope="module")
def driver(tiny_model):
    with updatable(tiny_model) as driver:
        yield driver


def cut(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "spoil", "cause"),
    [
        (lambda it: it | {NORM: it[NORM] * torch.nan}, None, "norm.weight holds a NaN"),
        (lambda it: it | {NORM: it[NORM][1:].clone()}, None, r"has shape \(119,\)"),
        (
            lambda it: {name: it[name] for name in it.keys() - {NORM}},
            None,
            f"lack the tensor {NORM}",
        ),
        (lambda it: it | {"extra": torch.ones(1)}, None, "no place for"),
        (None, cut, f": {WEIGHTS} is truncated"),
        (None, lambda it: (it / WEIGHTS).unlink(), "is missing"),
        (None, shutil.rmtree, "there is no folder"),
        (None, lambda it: edit_json(it / "config.json", rms_norm_eps=0.1), "in rms_norm_eps"),
    ],
)
def test_bad_weights_leave_the_old_ones_serving(driver, tiny_model, tmp_path, change, spoil, cause):
    before, folder = bits(driver), trained_copy(tiny_model, tmp_path / "bad", change or dict)
    if spoil:
        spoil(folder)
    with pytest.raises(StartupError, match=cause):
        update(driver, folder)
    assert bits(driver) == before


def outputs_until_ended(driver, *requests):
    joined, unfinished = {}, {each.id for each in requests}
    while unfinished:
        for output in driver.deliveries.get(timeout=60):
            if joined.setdefault(output.request_id, output) is not output:
                joined[output.request_id].extend(output)
            unfinished -= {output.request_id} if output.is_last else set()
    return [joined[each.id] for each in requests]


def begin(driver, long):
    driver.engine.submit([long])
    while driver.deliveries.empty():
        driver.engine.call(int)


def test_a_reply_in_hand_ends_on_the_old_weights_and_a_held_one_begins_on_the_new(
    tiny_model, trained
):
    with updatable(tiny_model) as driver:
        (expected,) = driver.run(probe(max_tokens=900))
        begin(driver, long := probe(max_tokens=900))
        driver.updates.drain()
        driver.engine.submit([held := probe()])
        update(driver, trained)
        old, new = outputs_until_ended(driver, long, held)
        assert (old.tokens, old.weight_versions) == (expected.tokens, expected.weight_versions)
        assert (new.tokens, new.weight_versions) == (
            bits(driver),
            (driver.updates.serving.weight_version,),
        )

        resumed = replace(probe(), generated=ids(old)[:3], weight_version=old.weight_versions[0])
        assert "have been replaced" in str(driver.run(resumed)[0].error)


def test_a_kept_reply_goes_on_as_the_new_weights_would_continue_it(tiny_model, trained):
    with updatable(tiny_model) as driver:
        first = driver.updates.serving.weight_version
        begin(driver, long := probe(max_tokens=900))
        driver.updates.apply(paused := RuntimeState(pause="keep"))
        written = driver.engine.load.generated_tokens
        driver.updates.apply(replace(update(driver, trained, paused), pause=None))
        (mixed,) = outputs_until_ended(driver, long)
        assert 0 < written < 900
        assert mixed.weight_versions == (first, driver.updates.serving.weight_version)
        resumed = replace(
            probe(max_tokens=900), generated=ids(mixed)[:written], weight_version=first
        )
        assert driver.run(resumed)[0].tokens == mixed.tokens[written:]


def test_an_aborted_reply_keeps_its_tokens(driver):
    begin(driver, long := probe(max_tokens=900))
    driver.updates.apply(RuntimeState(pause="abort"))
    (output,) = outputs_until_ended(driver, long)
    driver.updates.apply(RuntimeState())
    assert output.finish_reason == "abort"
    assert output.tokens == driver.run(probe(max_tokens=len(output.tokens)))[0].tokens


def test_the_prefix_cache_can_be_emptied_under_a_running_reply(driver):
    (expected,) = driver.run(probe(max_tokens=600))
    begin(driver, long := probe(max_tokens=600))
    driver.updates.reset_prefix_cache()
    assert outputs_until_ended(driver, long)[0].tokens == expected.tokens
    driver.updates.reset_prefix_cache()
    assert [driver.run(probe())[0].cached_tokens for _ in range(2)] == [0, 48]


def test_snapshots_outlast_their_source_and_go_when_they_are_replaced(tiny_model, tmp_path):
    with updatable(tiny_model) as driver:
        for step in range(3):
            state = update(
                driver, folder := trained_copy(tiny_model, tmp_path / str(step), seed=step)
            )
            shutil.rmtree(folder)
        store = driver.updates._worker.store
        assert [path.name for path in store.root.glob("rank-*/*")] == [state.weights.digest]

        serving = driver.updates.apply(replace(state, weights=Snapshot("0" * 16, str(folder))))
        assert "no copy of" in serving.problem


def broadcast(driver, tensors, ranks=1, **settings):
    """As a trainer does."""
    listener = socket.create_server(("127.0.0.1", 0))
    address = dict(zip(("master_address", "master_port"), listener.getsockname(), strict=True))
    init = InitInfo(**address, world_size=ranks + 1, **settings)
    described = UpdateInfo(
        names=list(tensors),
        dtype_names=[str(it.dtype).removeprefix("torch.") for it in tensors.values()],
        shapes=[list(it.shape) for it in tensors.values()],
    )
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(driver.updates.join_trainer, init, 1)
        group = join_trainer_group(init, 0, Device(), 30, listener)
        joined.result()
        received = pool.submit(driver.updates.receive, described)
        for some in described.broadcasts(init):
            group.broadcast(
                torch.cat([tensors[it.name].detach().flatten().view(torch.uint8) for it in some])
            )
        assert received.result()
    (digest,) = driver.updates.finish_receiving()
    driver.updates.check_weights(Snapshot(digest))
    driver.updates.apply(RuntimeState(weights=Snapshot(digest)))


@pytest.mark.parametrize("line", ["gpt2", "gpt_oss", "qwen3_moe", "gemma3"])
def test_a_trainer_s_own_names_and_shapes_are_understood(line, tmp_path):
    """In memory, transformers stacks experts and ties tables, whatever its files do."""
    write_line(line, tmp_path / "base")
    model = random_line(line).bfloat16()
    for weight in model.parameters():
        weight.data *= 0.9
    shutil.copytree(
        tmp_path / "base", tmp_path / "new", ignore=shutil.ignore_patterns("*.safetensors")
    )
    model.save_pretrained(tmp_path / "new")
    settings = {"language_model_only": True, "max_model_len": 128}
    with (
        driving(tmp_path / "new", **settings) as fresh,
        updatable(tmp_path / "base", **settings) as driver,
    ):
        broadcast(
            driver, dict(model.named_parameters()), packed=True, packed_buffer_size_bytes=50_000
        )
        assert bits(driver) == bits(fresh)


def test_what_a_trainer_does_not_send_is_kept(tiny_model, trained, tmp_path):
    old, new = load_file(tiny_model / WEIGHTS), load_file(trained / WEIGHTS)
    halves = [{name: it for name, it in new.items() if f".{layer}." in name} for layer in (0, 1)]
    both = trained_copy(tiny_model, tmp_path / "both", lambda _: old | halves[0] | halves[1])
    with driving(both) as fresh, updatable(tiny_model, tensor_parallel_size=2) as driver:
        for half in halves:
            broadcast(driver, half, ranks=2)
        with pytest.raises(StartupError, match="NaN"):
            broadcast(driver, {NORM: old[NORM] * torch.nan}, ranks=2)
        assert bits(driver) == bits(fresh)


def test_a_tied_head_follows_the_embedding(tmp_path):
    base = write_tiny_llama(tmp_path / "base", tie_word_embeddings=True)
    tensors, name = load_file(base / WEIGHTS), "model.embed_tokens.weight"
    table = tensors[name] * 2
    new = trained_copy(base, tmp_path / "new", lambda _: tensors | {name: table})
    twice = trained_copy(
        base, tmp_path / "twice", lambda _: tensors | {"lm_head.weight": tensors[name].clone()}
    )
    with driving(new) as fresh, updatable(twice) as driver:
        broadcast(driver, {name: table})
        assert bits(driver) == bits(fresh)


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def test_nccl_s_id_is_read_from_a_pickled_structure_without_loading_it():
    content = bytes(range(128))
    pickled = pickle.dumps(UniqueId.from_buffer_copy(content))
    assert unique_id_in(pickled.replace(b"UniqueId", b"Imported")) == content


def test_tensors_are_not_kept_from_files_that_have_been_overwritten(tiny_model, trained, tmp_path):
    served = shutil.copytree(tiny_model, tmp_path / "served")
    norm = {
        "model.norm.weight": load_file(served / "model.safetensors")["model.norm.weight"].clone()
    }
    with updatable(served) as driver:
        before = bits(driver)
        (served / "model.safetensors").unlink()
        shutil.copy(trained / "model.safetensors", served)
        with pytest.raises(StartupError, match=r"not sent, and the files .* have changed"):
            broadcast(driver, norm)
        assert bits(driver) == before


def test_one_update_at_a_time(driver):
    driver.updates.claim("first")
    with pytest.raises(StartupError, match="another update"):
        driver.updates.claim("second")
    driver.updates.release("second")
    with pytest.raises(StartupError, match="another update"):
        driver.updates.claim("third")
    driver.updates.release("first")
    driver.updates.claim("second")
    driver.updates.release("second")

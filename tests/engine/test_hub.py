"""Downloads, through the hub's real client."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import constants
from tenacity import wait_none

from lockstep.deployments.config import ModelConfig
from lockstep.deployments.routing.input_processor import InputProcessor
from lockstep.deployments.serve.pinning import pin_files, pin_revision
from lockstep.engine.checkpoint.locate import locate, locate_tokenizer, with_weights
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import StartupError
from support.engines import driving
from support.families import WRITERS
from support.hub import HANG_UP, NAME, TOKEN, serving_hub

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def index_of(*shards):
    return json.dumps({"weight_map": {shard: shard for shard in shards}}).encode()


@pytest.fixture
def small(tiny_model):
    return {name: content for name, content in files_in(tiny_model).items() if name != WEIGHTS}


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with serving_hub() as hub:
        hub.commit(files_in(tiny_model))
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr("lockstep.engine.checkpoint.hub._BACK_OFF", wait_none())
        yield hub


def run_engine(config):
    with driving(config.model, load_format=config.load_format) as driver:
        return driver.tokens([5], max_tokens=3, seed=1)


def test_the_head_and_gateways_fetch_no_weights(hub, small):
    hub.commit(hub.commits[hub.main] | {"trainer_state.json": b"{}", "onnx/config.json": b"{}"})
    pinned = pin_revision(ModelConfig(model=NAME, draft_model=NAME))
    assert pinned.revision == hub.main
    assert InputProcessor(pinned).tokenizer.encode("tea")
    assert hub.downloaded == set(small)


@pytest.mark.parametrize("start", [pin_files, run_engine])
def test_only_real_weights_are_fetched(hub, start):
    start(ModelConfig(model=NAME, load_format="dummy"))
    assert WEIGHTS not in hub.downloaded
    start(ModelConfig(model=NAME))
    assert WEIGHTS in hub.downloaded


@pytest.mark.parametrize("start", [pin_revision, pin_files, run_engine])
@pytest.mark.parametrize(
    "change", [{"model_type": "mamba"}, {"quantization_config": {"quant_method": "hqq"}}], ids=str
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, start, change):
    files = hub.commits[hub.main]
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | change).encode()
    with pytest.raises(StartupError, match=next(iter(change))):
        start(ModelConfig(model=NAME))
    assert WEIGHTS not in hub.downloaded


@pytest.mark.parametrize(
    "settings", [{"max_model_len": 5000}, {"quantization": "awq"}, {"draft_model": "org/absent"}]
)
def test_so_are_settings_that_it_cannot_serve(hub, settings):
    with pytest.raises(StartupError, match=r"trained for|not quantised|--draft-model"):
        pin_files(ModelConfig(model=NAME, **settings))
    assert WEIGHTS not in hub.downloaded


@pytest.mark.parametrize(
    ("wanted", "spare"),
    [
        (
            {INDEX: index_of("a[1].safetensors", "parts/b.safetensors")}
            | dict.fromkeys(["a[1].safetensors", "parts/b.safetensors"], b"weights"),
            ["a1.safetensors", "model-00001-of-00009.safetensors", "pytorch_model.bin"],
        ),
        ({WEIGHTS: b"weights"}, ["model.fp16.safetensors", "consolidated.safetensors", INDEX]),
        ({INDEX: index_of("gone.safetensors"), "pytorch_model.bin": b"weights"}, ["optimizer.bin"]),
        (
            {"quantize_config.json": b'{"bits": 4, "group_size": 32}'}
            | {"gptq_model-4bit-32g.safetensors": b"weights"},
            ["gptq_model-8bit-32g.safetensors"],
        ),
    ],
    ids=["an index", "one file", "a stale index", "AutoGPTQ's name"],
)
def test_just_the_files_that_loading_reads_are_fetched(hub, small, wanted, spare):
    hub.commit(small | wanted | dict.fromkeys(spare, b"spare"))
    checkpoint = Checkpoint.fetch(NAME)
    assert hub.downloaded == {*small, *wanted}
    read = {str(path.relative_to(checkpoint.folder)) for path in checkpoint.format.weight_files()}
    assert read == {name for name, content in wanted.items() if content == b"weights"}


def test_a_shard_that_the_repository_lacks_is_named(hub, small):
    hub.commit(small | {INDEX: index_of("a.safetensors", "b.safetensors"), "a.safetensors": b"a"})
    with pytest.raises(StartupError, match=r"b\.safetensors is missing"):
        pin_files(ModelConfig(model=NAME))


@pytest.mark.parametrize("has_full_config", [False, True])
def test_meta_s_layout_is_fetched_and_then_needs_no_hub(
    hub, small, tmp_path, monkeypatch, has_full_config
):
    (folder := tmp_path / "meta").mkdir()
    WRITERS["meta-llama-2"](folder)
    hub.commit(
        files_in(folder) | {"config.json": small["config.json"] if has_full_config else b"{}"}
    )
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        format = Checkpoint.fetch(NAME).format
        assert (format.name, len(format.weight_files())) == ("Meta", 2)


@pytest.mark.parametrize(
    "names",
    [
        ["vocab.json", "merges.txt", "added_tokens.json"],
        ["tokenizer.json", "additional_chat_templates/tool_use.jinja"],
        ["tokenizer.model.v3"],
    ],
    ids=str,
)
def test_every_file_of_a_tokenizer_is_fetched(hub, names):
    hub.commit(dict.fromkeys([*names, WEIGHTS], b"{}"))
    assert locate_tokenizer(NAME, []).name == names[0]
    assert hub.downloaded == set(names)


def test_the_weights_are_of_the_commit_that_was_checked(hub, small):
    folder, weights = locate(NAME, weights=False), hub.commits[hub.main][WEIGHTS]
    hub.commit(small | {WEIGHTS: b"newer"})
    assert (with_weights(NAME, folder) / WEIGHTS).read_bytes() == weights


@pytest.mark.parametrize("fault", [HANG_UP, 408, 429, 500, 503])
def test_passing_faults_are_retried(hub, fault):
    hub.faults = [fault] * 3
    assert (locate(NAME) / WEIGHTS).is_file()
    assert not hub.faults


def test_a_hub_that_stays_down_fails_only_what_is_not_cached(hub):
    hub.faults = [503] * 100
    with pytest.raises(StartupError, match="503"):
        locate(NAME)
    assert hub.calls == 5
    hub.faults = []
    folder = locate(NAME)
    hub.faults = [503] * 100
    assert locate(NAME) == folder


@pytest.mark.parametrize(
    ("name", "revision", "faults", "advice"),
    [
        ("org/private", None, [], "neither a folder nor a public repository.*HF_TOKEN"),
        (NAME, "v2", [], "no revision 'v2'"),
        (NAME, None, [403], "refused access.*HF_TOKEN"),
    ],
)
def test_a_lasting_fault_is_explained_at_once(hub, name, revision, faults, advice):
    hub.faults = list(faults)
    with pytest.raises(StartupError, match=advice):
        locate(name, revision)
    assert hub.calls == 1


def test_a_gated_model_asks_for_a_token_and_takes_it(hub, monkeypatch):
    hub.is_gated = True
    for next_token in ("hf_another", TOKEN):
        with pytest.raises(StartupError, match=r"is gated: accept its terms .* HF_TOKEN"):
            locate(NAME)
        monkeypatch.setenv("HF_TOKEN", next_token)
    assert (locate(NAME) / WEIGHTS).is_file()


@pytest.mark.parametrize("kept", [[], ["config.json"], ["config.json", "tokenizer.json"]], ids=str)
def test_a_repository_of_gguf_files_is_named_as_such(hub, small, kept):
    hub.commit({name: small[name] for name in kept} | {"Q4_K_M/model.gguf": b"GGUF"})
    with pytest.raises(StartupError, match="only GGUF weights"):
        pin_files(ModelConfig(model=NAME))
    assert hub.downloaded == set(kept)


def test_a_read_only_cache_is_used_and_what_it_lacks_goes_elsewhere(hub, tmp_path, monkeypatch):
    mounted, access = locate(NAME, weights=False), os.access

    def may(path, mode):  # permissions would not stop root
        return access(path, mode) and not (mode & os.W_OK and Path(path) in mounted.parents)

    monkeypatch.setattr(os, "access", may)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    hub.calls = 0
    assert (locate(NAME, weights=False), hub.calls) == (mounted, 0)
    (weights,) = Checkpoint.fetch(NAME).format.weight_files()
    assert weights.is_relative_to(tmp_path / "home")

"""Config files, as people write them."""

import argparse
import codecs
import json
from pathlib import Path

import pytest

from lockstep.cli.settings.server import add_settings, read_settings
from lockstep.deployments.config import ServerConfig
from lockstep.engine.errors import StartupError

ROOT = Path(__file__).parents[2]
CLEAN = """\
port: 9000
models:
  - model: org/模型
    revision: 1.10
    tensor_parallel_size: 2
    dtype: float16
    max_model_len: 4096
    enable_prefix_caching: false
    override_generation_config: {top_k: 5}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCKSTEP_API_KEY", raising=False)

    def settings(content, *flags):
        (path := tmp_path / "c.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        parser = argparse.ArgumentParser()
        add_settings(parser)
        return read_settings(parser.parse_args(["--config", str(path), *flags]))

    return settings


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "\n\n" + CLEAN.replace("\n", "  \n\n").rstrip(),
        CLEAN.replace("port", "Port").replace("float16", "Half").replace("false", "No"),
        CLEAN.replace("tensor_parallel_size", "tp").replace(
            "max_model_len: 4096", "max-model-len: 4K"
        ),
        "version: 1\n" + CLEAN + "    tokenizer:\n",
        CLEAN.replace("models:\n  - ", "").replace("    ", ""),
    ],
    ids=["bom", "utf-16", "crlf", "blanks", "case", "as flags", "empty key", "one model"],
)
def test_every_way_to_write_it_means_the_same(read, variant):
    assert read(variant).model_dump() == read(CLEAN).model_dump()
    assert read(variant).models[0].revision == "1.10"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("dtype", "dtpye"), r"models\[0\]: there is no key 'dtpye' .* mean dtype\?"),
        (CLEAN.replace("port", "prot"), r"did you mean port\?"),
        (CLEAN.replace("models", "modles"), r"did you mean models\?"),
        ("model: a\nprot: 1", r"did you mean port\?"),
        (CLEAN.replace("top_k", "topk"), r"did you mean top_k\?"),
        (CLEAN + "    port: 1\n", "port belongs at the top"),
        (CLEAN + "dtype: auto\n", "dtype belongs to a model"),
        (CLEAN + "    tp: 3\n", "line 10: tensor_parallel_size is set twice"),
        (CLEAN + "  - model: org/模型\n", "need served_model_names"),
        (CLEAN + "default_model: x\n", "must be one of org/模型"),
        (CLEAN + "version: 3\n", "reads versions 1 to 2, not 3"),
        (CLEAN + "version: [1]\n", "reads versions"),
        (CLEAN + "    queue_timeout: .nan\n", "queue_timeout"),
        (CLEAN + "    scale_up_delay: 5\n", "needs max_replicas"),
        (CLEAN.replace("    dtype", "\tdtype"), "line 6"),
        ("model: é".encode("latin-1"), "not UTF-8"),
        ("", "must hold settings"),
        ("[a]: b", "line 1"),
        ("a: " + "[" * 5000 + "]" * 5000, "nests over"),
        ("a: &a [*a]", "nests over"),
        ("model: !!python/object/apply:os.getpid []", "line 1"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_is_named(read, content, cause):
    with pytest.raises(StartupError, match=cause):
        read(content)


def test_flags_take_precedence(read):
    config = read(CLEAN, "--port", "1", "--tp", "3")
    assert (config.port, config.models[0].tensor_parallel_size) == (1, 3)


def test_settings_survive_their_journey_through_serve(read):
    config = read(CLEAN + "    max_replicas: 3\n    scale_down_delay: 9\n", "--api-key", "s3cret")
    sent = config.stored()
    assert ServerConfig.model_validate(sent).model_dump() == config.model_dump()
    assert "s3cret" not in str(sent)


@pytest.mark.parametrize("example", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(read, example):
    assert read(example.read_bytes(), "--api-key", "s3cret").models


def test_hf_overrides_are_the_same_in_a_file_and_as_a_flag(read):
    overrides = {"sliding_window": None, "A-b": {"Dtype": "half", "on": False}, "eos_token_id": 5}
    as_json = json.dumps(overrides)
    for written in as_json, repr(as_json):
        (model,) = read(f"model: m\nhf-overrides: {written}\n").models
        assert model.hf_overrides == overrides
    assert read("model: m\n", "--hf-overrides", as_json).models == [model]


def test_models_take_the_shared_settings_unless_they_have_their_own(read):
    a, b = read("""
        Settings: {TP: 2, max-model-len: 4K, data_parallel_size: 3, lora_modules: [x=org/x]}
        log-level: WARNING
        models:
          - {model: a, enable_lora: true, replicas: 1}
          - {model: b, tensor_parallel_size: 1, lora_modules: {}}
    """).models
    assert (a.tensor_parallel_size, a.replicas, a.lora_modules) == (2, 1, {"x": "org/x"})
    assert (b.tensor_parallel_size, b.replicas, b.lora_modules) == (1, 3, {})
    assert a.max_model_len == b.max_model_len == 4096
    assert read("settings: {tp: 2}", "c", "--tp", "3").models[0].tensor_parallel_size == 3


@pytest.mark.parametrize(
    ("shared", "cause"),
    [
        ("{tp: 0}", r"settings\.tensor_parallel_size: "),
        ("{max_model_length: 9}", "settings: .*did you mean max_model_len"),
        ("{port: 1}", "settings: port belongs at the top"),
        ("{model: b}", "name no model"),
        ("[tp]", "settings must be"),
    ],
)
def test_a_mistake_in_the_shared_settings_is_placed_there(read, shared, cause):
    with pytest.raises(StartupError, match=cause):
        read(f"settings: {shared}\nmodels: [{{model: a}}]")


def test_an_entry_can_undo_a_shared_setting_or_count_its_replicas_another_way(read):
    a, b = read("""
        settings: {max_model_len: 1024, worker_pool: h100, replicas: 2}
        models:
          - {model: a, max_model_len: auto, worker_pool: null, max_replicas: 3}
          - {model: b}
    """).models
    assert (a.max_model_len, a.worker_pool, a.most_replicas) == (None, None, 3)
    assert (b.max_model_len, b.worker_pool, b.most_replicas) == (1024, "h100", 2)
    (c,) = read("settings: {min_replicas: 0, max_replicas: 4}", "c", "--replicas=1").models
    assert (c.fewest_replicas, c.most_replicas) == (1, 1)

import codecs
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.engine.checkpoint.locate import locate
from lockstep.engine.config import EngineConfig
from lockstep.engine.core.start import start_rank
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.errors import StartupError
from support.engines import driving
from support.models import edit_json, write_tiny_llama

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_tensors(folder, change):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught, driving(folder, **settings):
        pass
    return str(caught.value)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors.pop(DOWN), f"lack the tensor {DOWN}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lack the tensor lm_head.weight"),
        (lambda tensors: tensors[DOWN][7, 7].fill_(torch.nan), f"{DOWN} holds a NaN"),
        (lambda tensors: tensors[DOWN][0, 0].fill_(-torch.inf), f"{DOWN} holds a NaN or an inf"),
        (lambda tensors: tensors.update({DOWN: torch.zeros(3, 3)}), f"{DOWN} has shape (3, 3)"),
        (
            lambda tensors: tensors.update({DOWN: tensors[DOWN].char()}),
            "unsupported type torch.int8",
        ),
        (lambda tensors: tensors.update({"stray.bias": torch.zeros(3)}), "such as stray.bias"),
    ],
)
def test_a_faulty_tensor_is_named(folder, change, named):
    edit_tensors(folder, change)
    assert named in refusal(folder)


def test_a_fault_in_a_follower_s_shard_reaches_the_leader(folder):
    edit_tensors(folder, lambda tensors: tensors[DOWN][-1, -1].fill_(torch.nan))
    assert f"{DOWN} holds a NaN" in refusal(folder, tensor_parallel_size=2)


def test_weights_that_overflow_the_chosen_type_are_named(folder):
    edit_tensors(folder, lambda tensors: tensors[DOWN][0, 0].fill_(1e6))
    assert f"{DOWN} holds values too large" in refusal(folder, dtype="float16")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    ],
    ids=["missing", "empty", "truncated", "pointer"],
)
def test_a_damaged_file_is_named(folder, name, damage):
    damage(folder / name)
    assert str(folder / name) in refusal(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(write_tiny_llama(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert refusal(tmp_path) == f"{shard} is missing"


@pytest.mark.parametrize(
    "setting",
    [
        {"model_type": "mamba"},
        {"hidden_act": "tanh"},
        {"hidden_size": -1},
        {"rms_norm_eps": float("inf")},
        {"num_key_value_heads": 4},
        {"rope_parameters": {"rope_type": "longrope"}},
        {"quantization_config": {"quant_method": "bitsandbytes"}},
    ],
    ids=str,
)
def test_an_unsupported_config_key_is_named(folder, setting):
    edit_json(folder / "config.json", **setting)
    assert next(iter(setting)) in refusal(folder)


def test_files_saved_on_windows_mean_the_same(folder, tiny_model):
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    with driving(folder) as saved, driving(tiny_model) as clean:
        assert saved.tokens([5], max_tokens=9, seed=1) == clean.tokens([5], max_tokens=9, seed=1)


def test_a_wrong_path_is_not_sent_to_the_hub(folder):
    with pytest.raises(StartupError, match="no folder"):
        locate(str(folder / "absent"))
    with pytest.raises(StartupError, match="is a file"):
        locate(str(folder / "config.json"))
    with pytest.raises(StartupError, match="no revision"):
        locate(str(folder), revision="main")


@pytest.mark.parametrize(
    ("files", "named", "advice"),
    [
        (["x.gguf"], "x.gguf", "GGUF is not supported"),
        ([], "Model.Q4_K_M.GGUF", "GGUF is not supported"),
        ([], "org/model-GGUF:Q4_K_M", "GGUF is not supported"),
        (["sha256-0a1b"], "sha256-0a1b", "GGUF is not supported"),
        (["x.gguf", "config.json"], ".", "only GGUF weights"),
        (["config.yaml"], "config.yaml", "--config"),
        ([], "configs/absent.yml", "--config"),
        (["adapter_config.json", "adapter_model.safetensors"], ".", "LoRA adapter"),
    ],
)
def test_what_is_given_in_place_of_a_model_is_named(tmp_path, monkeypatch, files, named, advice):
    monkeypatch.chdir(tmp_path)
    for name in files:
        (tmp_path / name).write_bytes(b"GGUF" if name.startswith("sha256") else b"{}")
    with pytest.raises(StartupError, match=advice):
        locate(named)


def test_weights_may_have_the_name_that_the_config_gives_them(folder):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    (folder / "model.gguf").touch()
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    with driving(folder) as driver:
        assert driver.tokens([5], max_tokens=1)
    edit_json(folder / "config.json", transformers_weights="../tuned.safetensors")
    assert "outside its folder" in refusal(folder)


def test_weights_take_three_quarters_of_their_file(real_model):
    decoder = start_rank(EngineConfig(model=str(real_model)), Channel()).runner.decoder
    assert decoder.weight_bytes <= 0.76 * (real_model / "model.safetensors").stat().st_size
    for size in range(1, 12):
        shares = [decoder.spec.attention[0].heads(Shard(rank, size)) for rank in range(size)]
        assert sum(heads.queries for heads in shares) == 9
        assert max(heads.queries for heads in shares) == -(-9 // size)

"""Fingerprints are equal just when two engines can continue each other's replies."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from lockstep.engine.checkpoint import checksums
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.engine.core import fingerprint as identity
from support.models import edit_json


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Has every file count as large, and lists those that are read."""
    paths, computed = [], checksums._computed
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr(checksums, "_LEAST_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(checksums, "_computed", lambda path: paths.append(path) or computed(path))
    return paths


def fingerprint(folder, device_kind="cpu", **settings):
    config = EngineConfig(model=str(folder), **settings)
    return identity.fingerprint(config, Checkpoint.open(folder), device_kind)


def flip_a_bit(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def test_the_build_id_changes_with_the_compiled_kernels(monkeypatch):
    before = identity.build_id()
    monkeypatch.setattr(identity, "SOURCE_DIGEST", "0" * 16)
    assert identity.build_id.__wrapped__() != before


def test_a_copy_that_runs_on_other_ranks_has_the_same_fingerprint(folder, tiny_model):
    other = fingerprint(folder, tensor_parallel_size=2, max_num_seqs=3, kv_cache_tokens=4096)
    assert other == fingerprint(tiny_model)


@pytest.mark.parametrize("least_large_bytes", [0, 2**30])
def test_any_bit_of_the_weights_changes_their_version(
    folder, reads, monkeypatch, least_large_bytes
):
    monkeypatch.setattr(checksums, "_LEAST_REMEMBERED_BYTES", least_large_bytes)
    monkeypatch.setattr(checksums, "_PIECE_BYTES", 50_000)
    path, config = folder / "model.safetensors", EngineConfig(model=str(folder))
    size, checkpoint = path.stat().st_size, Checkpoint.open(folder)
    prints = [identity.weight_version(config, checkpoint)]
    for position in [49_999, 50_000, size - 1, *random.Random(0).sample(range(size), 50)]:
        flip_a_bit(path, position)
        prints.append(identity.weight_version(config, checkpoint))
    assert len(set(prints)) == len(prints)


def test_whatever_else_changes_a_reply_changes_the_fingerprint(folder):
    changes = [{}, {"max_model_len": 512}, {"device_kind": "H100"}, {"dtype": "bfloat16"}]
    prints = [fingerprint(folder, **change) for change in changes]
    for change in (
        {"rms_norm_eps": 0.1},
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"eos_token_id": 7},
        {"quantization_config": {"quant_method": "fp8"}},
        {"quantization_config": {"quant_method": "fp8", "weight_scale_semantics": "inverse"}},
    ):
        edit_json(folder / "config.json", **change)
        prints.append(fingerprint(folder))
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit_json(folder / "tokenizer.json", model=model | {"merges": model["merges"][:-1]})
    prints.append(fingerprint(folder))
    assert len(set(prints)) == len(prints)


def test_a_large_file_is_read_once_for_all_ranks_and_again_when_it_changes(folder, reads):
    path = folder / "model.safetensors"
    with ThreadPoolExecutor(4) as ranks:
        (first,) = set(ranks.map(checksums.checksum, [path] * 8))
    assert reads == [path]
    changed = shutil.copy2(path, folder / "next")
    flip_a_bit(changed, 9999)
    shutil.copystat(path, changed)  # as rsync would
    changed.replace(path)
    assert checksums.checksum(path) != first


def test_checksums_need_no_cache(folder, reads, tmp_path):
    path = folder / "model.safetensors"
    first = checksums.checksum(path)
    shutil.rmtree(tmp_path / "assets")
    (tmp_path / "assets").touch()
    assert checksums.checksum(path) == first
    assert reads == [path, path]

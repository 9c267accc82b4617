"""The files that replace Yuan2.0's launch scripts, on tiny checkpoints in its two formats."""

import argparse
import shutil
from pathlib import Path

import pytest

from lockstep.cli.settings.server import add_settings, read_settings
from lockstep.deployments.protocols.yuan import YuanBody
from lockstep.deployments.routing.input_processor import InputProcessor
from lockstep.deployments.serve.pinning import pin_files
from support.families import WRITERS
from support.servers import serving

CONFIGS = Path(__file__).parents[2] / "configs" / "yuan"


def lay_out(folder, family):
    """As the scripts have it: a Megatron checkpoint's tokenizer is in a folder of its own."""
    (checkpoint := folder / "checkpoint").mkdir()
    WRITERS[family](checkpoint)
    if "megatron" in family:
        (folder / "tokenizer").mkdir()
        for file in checkpoint.glob("tokenizer*"):
            shutil.move(file, folder / "tokenizer")


@pytest.mark.parametrize(
    ("name", "family", "ranks", "defaults"),
    [
        ("2.1b", "yuan-megatron-1x1", 1, {"top_k": 5}),
        ("51b", "yuan-megatron-2x2", 4, {"top_k": 1}),
        ("102b", "yuan-megatron-2x2", 8, {"top_k": 1}),
        ("hf", "yuan", 1, {"temperature": 0}),
    ],
)
def test_each_finds_its_files_and_has_its_script_s_settings(
    tmp_path, monkeypatch, name, family, ranks, defaults
):
    lay_out(tmp_path, family)
    monkeypatch.chdir(tmp_path)
    add_settings(parser := argparse.ArgumentParser())
    config = read_settings(parser.parse_args(["--config", str(CONFIGS / f"{name}.yaml")]))
    model = pin_files(*config.models)
    input_processor = InputProcessor(model)
    assert (config.port, model.tensor_parallel_size, input_processor.defaults) == (
        8000,
        ranks,
        defaults,
    )
    assert "<sep>" in input_processor.tokenizer.control_tokens


def test_do_sample_samples_on_a_server_that_is_greedy_by_default():
    assert YuanBody(ques_list=[{"ques": "a"}], do_sample=True).settings()["temperature"] == 1


@pytest.mark.cluster
def test_the_2b_config_serves_a_megatron_checkpoint_on_a_cpu(tmp_path):
    lay_out(tmp_path, "yuan-megatron-1x1")
    config, elsewhere = CONFIGS / "2.1b.yaml", ["env", "-C", tmp_path]
    with serving("checkpoint", "--config", config, under=elsewhere) as server:

        def answer(**fields):
            body = {"ques_list": [{"ques": "The<sep>"}], "tokens_to_generate": 12} | fields
            return server.http.put("/yuan", json=body).json()["resData"]["output"][0]["ans"]

        top_five = server.text("The<sep>", max_tokens=12, top_k=5, seed=1)
        assert answer(random_seed=1) == top_five != answer(random_seed=1, top_k=0)
        assert answer(beam_width=2) == answer(num_beams=2)  # the default top_k is not in the way

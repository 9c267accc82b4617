"""The current lines' released configs, from $LOCKSTEP_TEST_DATA, and their small released weights.

$LOCKSTEP_TEST_MODELS may name more hub models to compare, with spaces between them.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lockstep.cli.main import main
from lockstep.engine.checkpoint.metadata import Checkpoint, detect_format
from lockstep.engine.loading.precision import Precision
from support.engines import driving, ids, request

CONFIGS = Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset"), "model-configs", "lines")
NAMES = [
    *("deepseek-v3", "devstral-small-2-24b", "gemma-4-26b-a4b", "gpt-oss-20b", "kimi-k2.5"),
    *("minimax-m2.5", "nemotron-3-nano-30b-a3b", "phi-4", "qwen3-30b-a3b", "qwen3.5-27b"),
    *("qwen3.5-35b-a3b", "qwen3.6-27b-nvfp4"),
]
MODELS = ["gpt2", "EleutherAI/pythia-160m", "ibm-granite/granite-4.0-350m"]
TEXT = "The lighthouse keeper counted 1,204 ships that winter, and wrote in her log: "

needs_data = pytest.mark.skipif(not CONFIGS.is_dir(), reason="LOCKSTEP_TEST_DATA names no folder")


@pytest.fixture
def released(tmp_path):
    def format_of(name):
        shutil.copyfile(CONFIGS / f"{name}.json", tmp_path / "config.json")
        return detect_format(tmp_path)

    return format_of


@needs_data
def test_every_config_is_covered():
    assert sorted(path.stem for path in CONFIGS.glob("*.json")) == sorted(NAMES)


@needs_data
@pytest.mark.parametrize("name", NAMES)
def test_a_config_gives_the_parameters_of_transformers_decoder(released, name):
    format = released(name)
    config = AutoConfig.from_pretrained(format.folder, trust_remote_code=False).get_text_config()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    tensors = {id(each): each for each in model.state_dict(keep_vars=True).values()}
    assert format.family(None).spec().parameters() == sum(map(torch.numel, tensors.values()))


@needs_data
@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("deepseek-v3", [f"{61 * 576 * 2 / 1024:.1f} KiB a cached token", "of fp8 weights"]),
        (
            "gpt-oss-20b",
            ["48.0 KiB a cached token", "24.0 KiB past 128 tokens", "12.9 GiB of mxfp4"],
        ),
        ("qwen3.5-27b", ["64.0 KiB a cached token", "150 MiB of state for each sequence"]),
        ("gemma-4-26b-a4b", ["220.0 KiB a cached token", "20.0 KiB past 1,024 tokens"]),
    ],
)
def test_inspect_needs_only_the_config(released, name, facts, capsys):
    main(["inspect", str(released(name).folder)])
    printed = capsys.readouterr().out
    assert [fact for fact in facts if fact not in printed] == [], printed


@needs_data
@pytest.mark.parametrize(
    ("name", "encodings"),
    [
        (
            "kimi-k2.5",
            {
                "mlp.experts.0.up_proj": "int4",
                "mlp.shared_experts.up_proj": None,
                "self_attn.o_proj": None,
            },
        ),
        ("qwen3.6-27b-nvfp4", {"mlp.up_proj": "nvfp4", "linear_attn.in_proj_z": "fp8"}),
        ("minimax-m2.5", {"mlp.experts.0.gate_proj": "fp8", "mlp.gate": None}),
    ],
)
def test_a_config_says_which_matrices_are_quantised(released, name, encodings):
    published = Precision.of("auto", released(name).quantisation()).published
    schemes = {module: published.scheme_of(f"model.layers.1.{module}") for module in encodings}
    assert {module: it and it.encoding for module, it in schemes.items()} == encodings


@pytest.mark.cluster
@pytest.mark.parametrize("name", os.environ.get("LOCKSTEP_TEST_MODELS", "").split() or MODELS)
def test_released_weights_agree_with_transformers(name):
    checkpoint = Checkpoint.fetch(name)
    prompt = checkpoint.tokenizer.encode(TEXT * 3)
    assert prompt == AutoTokenizer.from_pretrained(checkpoint.folder).encode(TEXT * 3)
    probe = request(prompt, max_tokens=16, seed=1, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    with driving(checkpoint.folder, max_model_len=128, kv_cache_tokens=128) as driver:
        (output,) = driver.run(probe)
    del driver
    tokens = prompt + ids(output)
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    with torch.inference_mode():
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    ours = torch.tensor([token.logprob for token in output.prompt_tokens + output.tokens])
    error = (ours - logprobs[range(len(ours)), tokens[1:]]).abs().max()
    print(f"{name}: at most {error:.1e} apart")
    assert error < 2e-3

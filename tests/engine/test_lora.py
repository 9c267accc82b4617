"""Adapters give PEFT's log-probabilities, and the same bits in any company."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.engine.errors import StartupError
from support.adapters import logprobs_by, write_adapter
from support.engines import driving, ids, random_prompt, request, search
from support.lines import LINES, random_line, write_line
from support.models import edit_json, write_tiny_llama

PROMPT = random_prompt(70, seed=1, vocabulary=300)
WEIGHTS = "adapter_model.safetensors"
KINDS = {
    "plain": {},
    "two matrices": {"target_modules": ["q_proj", "v_proj"], "r": 16},
    "one layer": {"target_modules": ["up_proj"], "layers_to_transform": [1], "r": 1},
    "rslora": {"use_rslora": True, "r": 33},
    "patterns": {"rank_pattern": {"k_proj": 7, r"1\.mlp.*": 2}, "alpha_pattern": {"gate_proj": 9}},
    "dora": {"use_dora": True},
    "tables": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "dora tables": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """By kind: the folder, and PEFT's model."""
    folders = {kind: tmp_path_factory.mktemp("adapter") for kind in KINDS}
    return {
        kind: (folder, write_adapter(tiny_model, folder, seed, **KINDS[kind]))
        for seed, (kind, folder) in enumerate(folders.items())
    }


def serving(model, adapters, **settings):
    modules = {kind: str(folder) for kind, (folder, _) in adapters.items()}
    return driving(model, enable_lora=True, lora_modules=modules, **settings)


@pytest.fixture(scope="module")
def driver(tiny_model, adapters):
    with serving(tiny_model, adapters) as driver:
        yield driver


def asking(driver, kind, prompt=PROMPT, **settings):
    settings = {"max_tokens": 12, "seed": 1, "logprobs": 2, "ignore_eos": True} | settings
    digest = driver.updates.serving.adapters[kind] if kind else ""
    return replace(request(prompt, **settings), adapter=digest)


def scores(driver, kind):
    (output,) = driver.run(asking(driver, kind, max_tokens=0, prompt_logprobs=0))
    assert output.error is None
    return torch.tensor([token.logprob for token in output.prompt_tokens], dtype=torch.double)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_the_log_probabilities_of_peft(driver, adapters, kind):
    expected = logprobs_by(adapters[kind][1], PROMPT)
    assert (scores(driver, kind) - expected).abs().max() < 2e-4
    assert (scores(driver, None) - expected).abs().max() > 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_loras": 2, "max_num_batched_tokens": 50, "kv_cache_tokens": 256},
        {"tensor_parallel_size": 2, "max_lora_rank": 40},
        {"tensor_parallel_size": 5, "enforce_eager": True},
        {"kernels": "portable", "threads": 3, "prompt_lookup": True},
    ],
    ids=str,
)
def test_the_bits_are_the_same_alone_and_mixed(tiny_model, adapters, driver, settings):
    kinds = [None, *KINDS] * 2
    alone = [driver.run(asking(driver, kind))[0].tokens for kind in kinds]
    with serving(tiny_model, adapters, **settings) as other:
        mixed = other.run(*(asking(other, kind) for kind in kinds))
    assert [output.tokens for output in mixed] == alone
    assert len({tuple(tokens) for tokens in alone}) == len(KINDS) + 1


def test_slots_change_no_bit_of_the_base_model(tiny_model, driver):
    mixed = driver.run(asking(driver, None), asking(driver, "plain"))[0]
    with driving(tiny_model) as plain:
        assert plain.run(asking(driver, None))[0].tokens == mixed.tokens


def test_a_prefix_is_shared_by_content_and_not_by_name(driver, adapters, tmp_path):
    prompt = random_prompt(64, seed=5)
    twin = driver.updates.read_adapter(
        "twin", str(shutil.copytree(adapters["plain"][0], tmp_path / "a"))
    )
    first = asking(driver, "plain", prompt)
    others = asking(driver, None, prompt), asking(driver, "dora", prompt)
    later = *others, replace(asking(driver, None, prompt), adapter=twin.digest)
    assert [driver.run(each)[0].cached_tokens for each in (first, *later)] == [0, 0, 0, 48]


def test_a_search_uses_its_adapter(driver):
    beams = search(PROMPT, 2, max_tokens=5)
    digest = driver.updates.serving.adapters["plain"]
    adapted = [replace(each, adapter=digest, id=f"{each.id}+") for each in beams]
    together = list(map(ids, driver.run(*beams, *adapted)))
    assert together[2:] == list(map(ids, driver.run(*adapted))) != together[:2]


def test_an_adapter_that_waits_for_a_slot_is_not_starved(tiny_model, adapters):
    with serving(tiny_model, adapters, max_loras=1, max_num_seqs=2) as driver:
        kinds = ["plain", "dora", *["plain"] * 12]
        requests = [
            asking(driver, kind, PROMPT[:5], max_tokens=9 + at) for at, kind in enumerate(kinds)
        ]
        waited = [output.queued_s for output in driver.run(*requests)]
    assert sorted(waited).index(waited[1]) < 4


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantised_base_takes_adapters(tiny_model, adapters, quantization):
    results = []
    for size in 1, 2:
        with serving(
            tiny_model, adapters, quantization=quantization, tensor_parallel_size=size
        ) as driver:
            results.append(torch.stack([scores(driver, kind) for kind in (None, "plain", "dora")]))
    assert results[0].equal(results[1])
    for found, kind in zip(results[0][1:], ("plain", "dora"), strict=True):
        expected = logprobs_by(adapters[kind][1], PROMPT)
        assert (found - expected).abs().mean() < (results[0][0] - expected).abs().mean() / 2


def targets_of(model):
    """Every matrix of the decoder, and every stack of experts."""
    outside = ("vision", "visual", "projector", "connector", "lm_head", "embed_out")
    modules = [
        name
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D")
        and not any(map(name.__contains__, outside))
    ]
    stacks = [name for name, it in model.named_parameters() if it.dim() == 3 and "experts" in name]
    return {"target_modules": modules, "target_parameters": stacks or None}


@pytest.mark.parametrize("line", LINES)
def test_every_line_of_models_takes_an_adapter_on_every_matrix(line, tmp_path):
    write_line(line, tmp_path / "base")
    model = random_line(line)
    targets = targets_of(model)
    if any(
        "mamba" in name or "mixer" in name for name in targets["target_modules"]
    ):  # as PEFT insists
        targets["target_modules"] = [it for it in targets["target_modules"] if "out_proj" not in it]
    adapted = write_adapter(model, tmp_path / "adapter", size=0.15, **targets)
    adapters = {"all": (tmp_path / "adapter", adapted)}
    with serving(
        tmp_path / "base", adapters, language_model_only=True, max_model_len=128
    ) as driver:
        found, base = scores(driver, "all"), scores(driver, None)
    assert (found - logprobs_by(adapted, PROMPT)).abs().max() < 5e-4
    assert (found - base).abs().max() > 0.05


@pytest.mark.parametrize("line", ["gpt_oss", "deepseek_v3"])
def test_adapted_experts_are_exact_over_ranks(line, tmp_path):
    write_line(line, tmp_path / "base")
    model, results = random_line(line), []
    adapters = {"all": (tmp_path / "a", write_adapter(model, tmp_path / "a", **targets_of(model)))}
    whole = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}
    for layout in {}, {"tensor_parallel_size": 3}, whole:
        kinds = [None, "all"] if layout else ["all"]
        with serving(tmp_path / "base", adapters, max_model_len=128, **layout) as driver:
            results.append(driver.run(*(asking(driver, kind) for kind in kinds))[-1].tokens)
    assert results[0] == results[1] == results[2]


def without(*parts):
    def edit(folder):
        tensors = load_file(folder / WEIGHTS)
        kept = {name: it for name, it in tensors.items() if not all(map(name.__contains__, parts))}
        save_file(kept, folder / WEIGHTS)

    return edit


def with_tensor(name, tensor):
    def edit(folder):
        save_file(
            load_file(folder / WEIGHTS) | {f"base_model.model.{name}": tensor}, folder / WEIGHTS
        )

    return edit


def with_config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def for_model(**settings):
    return lambda folder: write_adapter(
        write_tiny_llama(folder / "other", **settings), folder, target_modules=["q_proj"]
    )


Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (for_model(hidden_size=96), "another base model: its .* maps"),
        (for_model(num_hidden_layers=3), "layers.2.* no such matrix"),
        (for_model(num_hidden_layers=1), "no factors for model.layers.1"),
        (without(Q, "lora_B"), f"{Q}.lora_B is missing"),
        (without(Q), f"no factors for {Q}"),
        (without("lora"), "has no LoRA factors"),
        (
            lambda it: (it / WEIGHTS).write_bytes((it / WEIGHTS).read_bytes()[:-9]),
            f": {WEIGHTS} is truncated",
        ),
        (lambda it: (it / WEIGHTS).unlink(), f"{WEIGHTS} is missing"),
        (lambda it: (it / "adapter_config.json").write_text("{"), "not valid JSON"),
        (shutil.rmtree, "there is no folder"),
        (with_tensor(f"{Q}.lora_A.weight", torch.full((4, 120), torch.nan)), "NaN"),
        (with_tensor(f"{Q}.lora_B.bias", torch.ones(120)), "bias is no LoRA factor"),
        (with_tensor("model.norm.weight", torch.ones(120)), "modules_to_save"),
        (with_config(r=8), "gives it rank 8"),
        (with_config(use_dora=True), "lora_magnitude_vector is missing"),
        (with_config(peft_type="IA3"), "peft_type"),
        (with_config(init_lora_weights="pissa"), "changed the base model"),
        (with_config(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (with_config(alpha_pattern={"(": 1}), "pattern"),
        (
            lambda it: write_adapter(write_tiny_llama(it / "same"), it, r=65),
            "--max-lora-rank is 64",
        ),
    ],
)
def test_a_wrong_adapter_is_refused_by_name(driver, adapters, tmp_path, spoil, cause):
    before = scores(driver, "plain")
    spoil(folder := shutil.copytree(adapters["plain"][0], tmp_path / "wrong"))
    with pytest.raises(StartupError, match=f"the adapter odd .*{cause}"):
        driver.updates.read_adapter("odd", str(folder))
    assert scores(driver, "plain").equal(before)


def test_an_embedding_that_was_trained_too_is_refused(driver, adapters, tmp_path):
    folder = shutil.copytree(adapters["tables"][0], tmp_path / "wrong")
    name = "model.embed_tokens.base_layer.weight"
    with_tensor(name, load_file(folder / WEIGHTS)[f"base_model.model.{name}"] + 0.01)(folder)
    with pytest.raises(StartupError, match=r"replaces the weights of model\.embed_tokens"):
        driver.updates.read_adapter("odd", str(folder))


def test_a_config_is_read_as_people_save_it_and_the_weights_may_be_pickled(
    driver, adapters, tmp_path
):
    folder = shutil.copytree(adapters["plain"][0], tmp_path / "saved")
    text = json.dumps(json.loads((folder / "adapter_config.json").read_text()), indent=1)
    (folder / "adapter_config.json").write_text(text, "utf-8-sig", newline="\r\n")
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    digest = driver.updates.read_adapter("saved", str(folder)).digest
    shutil.rmtree(folder)
    theirs, ours = driver.run(
        asking(driver, "plain"), replace(asking(driver, None), adapter=digest)
    )
    assert ours.tokens == theirs.tokens


def test_a_request_for_an_unknown_adapter_fails_alone(driver):
    wrong, right = driver.run(
        replace(asking(driver, None), adapter="0" * 16), asking(driver, "plain")
    )
    assert "not loaded" in str(wrong.error)
    assert len(right.tokens) == 12

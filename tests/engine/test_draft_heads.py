"""Multi-token-prediction and EAGLE-3 heads, against heads built of transformers' own layers."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm

from lockstep.engine.errors import StartupError
from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.speculation import proposers
from support.engines import driving, ids, random_prompt, request
from support.families import HIDDEN, SIZES, random_model
from support.lines import FULL, random_line, write_line
from support.models import edit_json

PROMPT = random_prompt(40, seed=1, vocabulary=360)
DRAFT_TOKENS = 3
MTP_LINES = {
    "deepseek_v3": ({"first_k_dense_replace": 0, "num_hidden_layers": 1}, "model.layers.2."),
    "qwen3_5_text": ({"layer_types": [FULL], "num_hidden_layers": 1}, "mtp.layers.0."),
    "nemotron_h": ({"layers_block_type": [FULL, "moe"], "num_hidden_layers": 2}, "mtp.layers."),
}


def gains():
    return torch.empty(HIDDEN).uniform_(0.5, 1.5)


def matrix(outputs, inputs):
    return torch.randn(outputs, inputs) * inputs**-0.5


def with_mtp(name, folder):
    """Adds a head to the checkpoint. Returns the model's states and the head, as functions."""
    (changes, prefix), donor = MTP_LINES[name], folder / "donor"
    write_line(name, folder)
    write_line(name, donor, **changes)
    model, head = random_line(name), random_line(name, **changes)
    first, second, merge = gains(), gains(), matrix(HIDDEN, 2 * HIDDEN)
    stored = load_file(donor / "model.safetensors")
    final = next(
        it
        for key, it in stored.items()
        if key.endswith((".norm.weight", "_f.weight")) and "layers" not in key
    )
    start = "layers." if name == "nemotron_h" else "layers.0."
    tensors = {prefix + key.partition(start)[2]: it for key, it in stored.items() if start in key}
    names = {
        "deepseek_v3": [
            prefix + each for each in ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        ],
        "qwen3_5_text": [
            f"mtp.{each}" for each in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        ],
        "nemotron_h": [
            prefix + each for each in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")
        ],
    }[name]
    offset = float(name == "qwen3_5_text")
    parts = first - offset, second - offset, merge, final
    tensors |= {f"{key}.weight": it for key, it in zip(names, parts, strict=True)}
    path = folder / "model.safetensors"
    save_file({key: it.clone() for key, it in (load_file(path) | tensors).items()}, path)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    epsilon = getattr(model.config, "rms_norm_eps", 1e-5)

    def draft(tokens, states):
        embedded = model.get_input_embeddings()(tokens)
        normed = [
            rms_norm(x, [HIDDEN], gain, epsilon)
            for x, gain in ((embedded, first), (states, second))
        ]
        inputs = linear(torch.cat(normed, 1), merge)[None]
        state = head.base_model(inputs_embeds=inputs, use_cache=False).last_hidden_state[0, -1]
        return model.lm_head(state), state

    return lambda tokens: model.base_model(tokens[None], use_cache=False).last_hidden_state[
        0
    ], draft


def with_eagle(folder, is_speculators):
    """Writes a model, and a head in `folder / "head"`."""
    write_line(
        "smollm3",
        folder,
        **(
            deeper := {"num_hidden_layers": 6, "no_rope_layers": [1] * 6, "layer_types": [FULL] * 6}
        ),
    )
    model, donor = random_line("smollm3", **deeper), random_model("Llama", num_hidden_layers=1)
    layer, count = donor.model.layers[0], 300
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(layer.self_attn, name, torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False))
    token_ids = torch.randperm(360)[:count].sort().values
    own = {"fc": matrix(HIDDEN, 3 * HIDDEN), "lm_head": matrix(count, HIDDEN), "norm": gains()}
    prefix, state_gain = "layers.0." if is_speculators else "midlayer.", gains()
    tensors = {
        prefix + key: it
        for key, it in (layer.state_dict() | {"hidden_norm.weight": state_gain}).items()
    }
    tensors |= {f"{key}.weight": it for key, it in own.items()}
    tensors |= {"d2t": token_ids - torch.arange(count), "t2d": torch.zeros(530, dtype=torch.bool)}
    config = SIZES | {"model_type": "llama", "num_hidden_layers": 1}
    if is_speculators:
        config = {"transformer_layer_config": config, "norm_before_residual": True}
    (head := folder / "head").mkdir()
    (head / "config.json").write_text(json.dumps(config | {"draft_vocab_size": count}))
    save_file(tensors, head / "model.safetensors")
    normed = partial(rms_norm, normalized_shape=[HIDDEN], eps=1e-6)

    def states_of(tokens):
        inputs = model(tokens[None], output_hidden_states=True).hidden_states
        return linear(torch.cat([inputs[at][0] for at in (2, 3, 3)], 1), own["fc"])

    def draft(tokens, states):
        read = normed(states, weight=state_gain)
        inputs = torch.cat([layer.input_layernorm(model.model.embed_tokens(tokens)), read], 1)[None]
        rope = donor.model.rotary_emb(inputs, torch.arange(len(tokens))[None])
        mask = torch.full([len(tokens)] * 2, -torch.inf).triu(1)
        attended = layer.self_attn(inputs, position_embeddings=rope, attention_mask=mask)[0][0]
        state = ((read if is_speculators else states) + attended)[-1]
        state = state + layer.mlp(layer.post_attention_layernorm(state))
        logits = torch.full([530], -torch.inf)
        logits[token_ids] = linear(normed(state, weight=own["norm"]), own["lm_head"])
        return logits, state

    return states_of, draft


@pytest.fixture
def drafts(monkeypatch):
    """Has every step draft. Gives the position and the logits of each draft token."""
    seen, sample = [], Sampler.sample_draft

    def watch(sampler, logits, chunks):
        seen.extend(
            (chunk.span.stop, row.clone()) for chunk, row in zip(chunks, logits, strict=True)
        )
        sample(sampler, logits, chunks)

    monkeypatch.setattr(Sampler, "sample_draft", watch)
    monkeypatch.setattr(
        proposers,
        "_best_length",
        lambda _, it, cost: (most := it.most_tokens, 1e3 * most, 1 + 1e3 * most),
    )
    return seen


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("deepseek_v3", 1), ("qwen3_5_text", 2), ("nemotron_h", 1), ("eagle", 3), ("speculators", 1)],
)
def test_a_head_drafts_what_its_definition_gives_and_changes_no_bit(name, ranks, drafts, tmp_path):
    if name in MTP_LINES:
        (states_of, draft), settings = with_mtp(name, tmp_path), {}  # it is found by default
    else:
        states_of, draft = with_eagle(tmp_path, name == "speculators")
        settings = {"draft_model": str(tmp_path / "head")}
    probe = partial(request, PROMPT, max_tokens=20, temperature=0, ignore_eos=True, logprobs=0)
    probing = partial(driving, tmp_path, prompt_lookup=False)
    with probing(mtp=False) as driver:
        (plain,) = driver.run(probe())
    settings |= {"tensor_parallel_size": ranks, "max_num_batched_tokens": 24}
    if name in ("qwen3_5_text", "speculators"):
        settings |= {"pipeline_parallel_size": 2}
    with probing(num_speculative_tokens=DRAFT_TOKENS, **settings) as driver:
        token_count = driver.engine.executor.sampler.tokenizer.token_count
        is_recurrent = name in ("qwen3_5_text", "nemotron_h")  # its snapshot is short of the end
        for cached_tokens in (0, 16 if is_recurrent else 32):
            drafts.clear()
            (output,) = driver.run(probe())
            assert (output.tokens, output.cached_tokens) == (plain.tokens, cached_tokens)
            assert len(drafts) > 5 * DRAFT_TOKENS
            for first in range(0, 3 * DRAFT_TOKENS, DRAFT_TOKENS):
                tokens = torch.tensor([*PROMPT, *ids(plain)][: drafts[first][0]])
                with torch.inference_mode():
                    tokens, states = tokens[1:], states_of(tokens[:-1])
                    for _, logits in drafts[first : first + DRAFT_TOKENS]:
                        expected, state = draft(tokens, states)
                        torch.testing.assert_close(logits, expected, rtol=0, atol=2e-4)
                        tokens = torch.cat([tokens, logits[:token_count].argmax()[None]])
                        states = torch.cat([states, state[None]])


def test_a_head_that_is_missing_or_is_another_model_s_is_refused(tmp_path, tiny_model):
    with_eagle(tmp_path, is_speculators=False)
    write_line("deepseek_v3", bare := tmp_path / "bare")
    for folder, settings, cause in [
        (tmp_path, {"mtp": True}, "--mtp: this model has no multi-token-prediction layers"),
        (bare, {"mtp": True}, "--mtp: the weights have no multi-token-prediction layers"),
        (bare, {"mtp": True, "draft_model": "any"}, "either --mtp or --draft-model"),
        (bare, {"draft_model": str(tmp_path / "head")}, r"reads the layers \[2, 1, -1\]"),
        (tiny_model, {"draft_model": str(tmp_path / "head")}, "it is for a model 96 wide"),
    ]:
        with pytest.raises(StartupError, match=cause), driving(folder, **settings):
            pass

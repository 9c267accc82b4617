"""The current model lines, against transformers, and exact whatever else the engine is doing."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.checkpoint.metadata import Checkpoint, detect_format
from lockstep.engine.errors import StartupError
from lockstep.engine.families.registry import FAMILIES
from lockstep.engine.families.registry import WRAPPERS as SERVED_WRAPPERS
from support.engines import driving, random_prompt, request, search
from support.families import logits_of
from support.lines import LINES, TEXT_MODELS, WRAPPERS, random_line, write_line
from support.models import edit_json

PROMPT = random_prompt(75, seed=1, vocabulary=360)
TOLERANCE = 2e-4  # a wrong mapping is out by about 1
UNUSUAL_CACHES = ["gemma4_text", "gpt_oss", "phi3", "qwen3_5_text", "nemotron_h", "deepseek_v3"]


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    """Gives a line's folder and its oracle, each written once."""
    written = {}

    def get(name):
        if name not in written:
            folder = tmp_path_factory.mktemp("line")
            written[name] = folder, write_line(name, folder)
        return written[name]

    return get


def run(folder, **settings):
    probe = request(PROMPT, max_tokens=30, ignore_eos=True, seed=1, logprobs=0, prompt_logprobs=0)
    with driving(folder, **{"max_model_len": 128} | settings) as driver:
        (output,) = driver.run(probe)
    assert output.error is None
    return output.prompt_tokens + output.tokens


def errors_against(oracle, scored):
    tokens = PROMPT[:1] + [token.id for token in scored]
    with torch.inference_mode():
        expected = oracle(tokens).log_softmax(-1)[range(len(scored)), tokens[1:]]
    return (torch.tensor([token.logprob for token in scored]) - expected).abs()


@pytest.mark.parametrize("name", LINES)
def test_matches_transformers_and_is_the_same_on_three_ranks(line, name):
    folder, oracle = line(name)
    alone = run(folder)
    assert errors_against(oracle, alone).max() < TOLERANCE
    assert errors_against(oracle, run(folder, kernels="reference")).max() < TOLERANCE
    assert (
        run(folder, tensor_parallel_size=3, kernels="portable", max_num_batched_tokens=7) == alone
    )

    checkpoint = Checkpoint.open(folder)
    stored = checkpoint.format.tensors().values()
    assert checkpoint.spec.parameters() == sum(each.map()[0].numel() for each in stored)


def test_every_wrapper_is_covered():
    assert WRAPPERS.keys() == SERVED_WRAPPERS.keys()


@pytest.mark.parametrize("name", UNUSUAL_CACHES)
def test_prefix_hits_preemption_speculation_and_beams_change_no_bit(line, name):
    def requests():
        prompts = [(PROMPT[:9] * 9)[:length] for length in (75, 65, 49, 33, 1)]
        common = {"max_tokens": 40, "ignore_eos": True, "logprobs": 0}
        sampled = [request(each, seed=1, temperature=len(each) % 3, **common) for each in prompts]
        return [*sampled, *search(PROMPT[:40], 3, **common | {"max_tokens": 12})]

    folder, common = line(name)[0], {"max_model_len": 128}
    with driving(folder, enable_prefix_caching=False, max_num_seqs=1, **common) as driver:
        alone = [driver.run(each)[0].tokens for each in requests()]
    with driving(folder, kv_cache_tokens=160, max_num_batched_tokens=21, **common) as driver:
        assert [output.tokens for output in driver.run(*requests())] == alone
        assert driver.engine.load.preemptions > 0
    with driving(folder, prompt_lookup=True, **common) as driver:
        assert [driver.run(each)[0].tokens for each in requests()] == alone
        assert driver.engine.load.guessed_tokens > 0
        (again,) = driver.run(requests()[0])
    assert (again.tokens, again.cached_tokens) == (alone[0], 64)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4", {"dtype": "bfloat16"}),
        ("gpt_oss", {"kv_cache_dtype": "fp8", "quantization": "int8"}),
        ("deepseek_v3", {"kv_cache_dtype": "fp8"}),
        ("glm4_moe_lite", {"kv_cache_dtype": "int8", "quantization": "int8"}),
        ("qwen3_next", {"dtype": "bfloat16"}),
        ("nemotron_h/latent", {"quantization": "int8"}),
    ],
    ids=str,
)
def test_narrow_types_stay_close_and_exact(line, name, settings):
    folder, oracle = line(name)
    alone = run(folder, **settings)
    # The median, since a rounding may rightly send a token to another expert.
    error = errors_against(oracle, alone).median()
    if settings.get("dtype") == "bfloat16":
        narrow = logits_of(random_line(name).bfloat16())
        tokens = PROMPT[:1] + [token.id for token in alone]
        with torch.inference_mode():
            theirs = narrow(tokens).float().log_softmax(-1)[range(len(alone)), tokens[1:]]
        scored = [
            token._replace(logprob=it) for token, it in zip(alone, theirs.tolist(), strict=True)
        ]
        assert error < 1.5 * errors_against(oracle, scored).median()
    else:  # less than one step of the cache's E4M3, or than eight of an 8-bit integer
        is_fp8 = settings.get("kv_cache_dtype") == "fp8"
        assert error < (torch.finfo(torch.float8_e4m3fn).eps if is_fp8 else 8 / 127)
    assert run(folder, tensor_parallel_size=2, max_num_batched_tokens=7, **settings) == alone


@pytest.mark.parametrize("name", ["gpt_neox", "olmo2", "qwen3_5_text"])
def test_no_exact_is_still_right(line, name):
    folder, oracle = line(name)
    scored = run(folder, exact=False, tensor_parallel_size=2)
    assert errors_against(oracle, scored).max() < TOLERANCE


def test_longrope_takes_its_short_factors_if_only_the_short_context_is_served(line):
    folder, oracle = line("phi3")
    with driving(folder, max_model_len=64) as driver:
        (output,) = driver.run(request(PROMPT[:60], max_tokens=0, prompt_logprobs=0))
    assert errors_against(oracle, output.prompt_tokens).max() < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3_5_moe", "minimax_m2", "granitemoe", "gemma3", "hy_v3"])
def test_weights_as_transformers_holds_them_in_memory_load_too(line, name, tmp_path):
    write_line(name, tmp_path)
    random_line(name).bfloat16().save_pretrained(tmp_path, save_original_format=False)
    assert run(tmp_path) == run(line(name)[0])


def test_kimi_s_name_and_a_head_after_the_last_layer_are_accepted(line, tmp_path):
    write_line("deepseek_v3", tmp_path)
    edit_json(tmp_path / "config.json", model_type="kimi_k2")
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"model.layers.2.enorm.weight": torch.ones(96)}, path)
    assert run(tmp_path) == run(line("deepseek_v3")[0])
    save_file(tensors | {"model.layers.3.enorm.weight": torch.ones(96)}, path)
    with pytest.raises(StartupError, match=r"no place for .*layers\.3\.enorm"):
        run(tmp_path)


# They concern training, or only how a result is computed, or they follow from other keys.
HARMLESS = re.compile(
    r"initializer_range|use_cache|\w+_token_id|\w*(dropout|pdrop)|summary_\w+|output_router_logits"
    r"|router_(aux_loss_coef|jitter_noise)|pretraining_tp|is_decoder|reorder_and_upcast_attn"
    r"|\w*chunk_size|mamba_(d_head|ssm_cache_dtype)|use_mamba_kernels|time_step_(min|max|floor)"
    r"|expand|num_logits_to_keep|residual_in_fp32|rescale_prenorm_residual"
    r"|moe_shared_expert_overlap|enable_moe_fp32_combine"
)


@pytest.mark.parametrize("kind", sorted({name.partition("/")[0] for name in TEXT_MODELS}))
def test_every_key_of_transformers_config_is_read(kind):
    keys = vars(type(AutoConfig.for_model(kind)))["__annotations__"]
    read = set()
    for name, field in FAMILIES[kind].model_fields.items():
        alias = field.validation_alias
        read |= set(getattr(alias, "choices", [alias or name]))
    assert [key for key in keys if key not in read and not HARMLESS.fullmatch(key)] == []


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gpt_oss", {"swiglu_limit": 10}, "swiglu_limit"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 5}, "n_group must divide"),
        ("nemotron_h", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"layers_block_type": "M?"}, r"layers_block_type\[1\]"),
        ("qwen3_next", {"linear_conv_kernel_dim": 5}, "convolution of over 4"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["full_attention"]}, "an entry for each layer"),
        ("phi3", {"layer_types": ["full_attention"] * 2}, "window covers every layer"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "rotates whole heads"),
        ("gemma3", {"text_config": {"model_type": "mamba"}}, "model_type is 'mamba'"),
        ("gemma3", {"text_config": 3}, "text_config must be an object"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_from_the_config(line, tmp_path, name, change, cause):
    config = json.loads((line(name)[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(StartupError, match=cause):
        detect_format(tmp_path).family(None)


@pytest.mark.parametrize(
    "overrides", [{"sliding_window": 9}, {"text_config": {"sliding_window": 9}}]
)
def test_hf_overrides_reach_the_decoder(line, tmp_path, overrides):
    oracle = write_line("gemma3", tmp_path, sliding_window=9)
    scored = run(line("gemma3")[0], hf_overrides=overrides)
    assert errors_against(oracle, scored).max() < TOLERANCE


def test_an_override_outranks_the_file_s_other_spelling(line, tmp_path):
    oracle = write_line(
        "olmo2", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 50}
    )
    scored = run(line("olmo2")[0], hf_overrides={"rope_theta": 50, "mlp_bias": False})
    assert errors_against(oracle, scored).max() < TOLERANCE


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("gemma3", {"sliding_windw": 9}, "no key sliding_windw; did you mean sliding_window"),
        ("gemma3", {"rope_theta": 9}, "rope_theta would change nothing"),
        ("qwen3_5", {"text_config": {"full_attention_interval": 2}}, "would change nothing"),
        ("nemotron_h", {"num_hidden_layers": 2}, "num_hidden_layers would change nothing"),
    ],
    ids=str,
)
def test_an_override_that_would_be_dropped_is_refused(line, name, overrides, cause):
    with pytest.raises(StartupError, match=cause):
        detect_format(line(name)[0], overrides).family(None)


def test_a_processor_s_chat_template_is_the_last_resort(tmp_path):
    write_line("mistral3", tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    tokenizer = Checkpoint.open(tmp_path).tokenizer
    prompt = ChatFormat.load(tmp_path, tokenizer, None).encode([{"role": "user", "content": "tea"}])
    assert prompt == tokenizer.encode("tea", add_special_tokens=False)


def test_a_model_whose_layers_all_slide_may_have_a_context_longer_than_its_cache(line):
    small = {"kv_cache_tokens": 96, "max_num_batched_tokens": 16}
    assert run(line("phi3")[0], **small) == run(line("phi3")[0])
    with pytest.raises(StartupError, match="is 128, but the KV cache holds only 96"):
        run(line("gpt_oss")[0], **small)

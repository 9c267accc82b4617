"""Weights that are quantised at load, and checkpoints that are published so."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.checkpoint.quantised_tensors import QuantisedFiles
from lockstep.engine.checkpoint.tensors import ALL, TensorFiles
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError
from lockstep.engine.loading.precision import Precision
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.rounding import round_to_nearest
from support.engines import driving, random_prompt, request
from support.families import WRITERS
from support.lines import write_line
from support.models import edit_json, oracle_logprobs, write_tiny_llama
from support.quantised import (
    SCHEMES,
    awq,
    fp8,
    fp8_by_gptqmodel,
    gptq,
    modelopt_mixed,
    mxfp4,
    mxfp4_of,
    nvfp4,
    pack_quantized,
    publish,
)

PROMPT = random_prompt(60, seed=1, vocabulary=360)
CPU = torch.device("cpu")
TOLERANCE = 2e-3  # the C++ rounds inputs to 16 bits; a wrong mapping is out by about 1
DOWN = "model.layers.1.mlp.down_proj"
FORMATS = {
    "awq": awq(32),
    "gptq": gptq(4, 64),
    "gptq-act-order": gptq(4, 32, act_order=True),
    "gptq-8-bit-ungrouped": gptq(8, -1, act_order=True),
    "gptq-v2-wide-groups": gptq(4, 256, version="gptq_v2"),
    **{f"gptqmodel-{bits}-bit": gptq(bits, 32, by_gptqmodel=True) for bits in (4, 8)},
    **{f"gptqmodel-fp8-{each}": fp8_by_gptqmodel(each) for each in ("tensor", "row")},
    **{f"compressed-{each}": fp8(each) for each in ("tensor", "channel", "group", "block")},
    **{f"fp8-{each}": fp8(each, method="fp8") for each in ("tensor", "block")},
    "pack-quantized": pack_quantized(4, 32),
    "pack-quantized-zeros-act-order": pack_quantized(4, 32, symmetric=False, act_order=True),
    "pack-quantized-8-bit-channel": pack_quantized(8, None, symmetric=False),
    "mxfp4": mxfp4(),
    **{f"nvfp4-{each}": nvfp4(each) for each in ("modelopt", "compressed-tensors")},
    "modelopt-mixed": modelopt_mixed(),
}


def scores(folder, **settings):
    with driving(folder, max_model_len=128, **settings) as driver:
        (output,) = driver.run(request(PROMPT, max_tokens=0, prompt_logprobs=0))
    assert output.error is None
    return torch.tensor([token.logprob for token in output.prompt_tokens], dtype=torch.float64)


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught, driving(folder, **settings):
        pass
    return str(caught.value)


def down_projections(folder, twin, rows=ALL):
    """One matrix as Lockstep reads it, and as its publisher meant it."""
    checkpoint = Checkpoint.open(folder)
    files = QuantisedFiles(
        TensorFiles(folder, checkpoint.format.tensors()), checkpoint.quantisation
    )
    weight = load_file(twin / "model.safetensors")[f"{DOWN}.weight"]
    return files.read(DOWN, tuple(weight.shape), rows).widened(), weight[rows]


@pytest.fixture
def published(tmp_path):
    def write(format, family="llama"):
        (folder := tmp_path / "published").mkdir()
        WRITERS.get(family, partial(write_line, family))(folder)
        publish(folder, tmp_path / "twin", *FORMATS[format])
        return folder, tmp_path / "twin"

    return write


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_rounding_is_to_the_nearest_code_and_ignores_other_rows(scheme):
    weights = (torch.randn(900, 300) * torch.logspace(-6, 3, 900)[:, None]).bfloat16()
    weights[3], weights[4], weights[5] = 0, 1, -weights[5].abs()
    widened = round_to_nearest(weights, scheme, CPU).widened()
    steps = {"int8": 255, "int4": 15, "fp8": 28}[scheme.encoding]  # fp8's widest is 32 in 2 x 448
    step = 2 * weights.abs().amax(1, keepdim=True).float() / steps
    assert ((widened - weights).abs() <= 0.51 * step).all()
    assert torch.equal(round_to_nearest(weights[433:440], scheme, CPU).widened(), widened[433:440])


@pytest.mark.parametrize(
    ("family", "asked"),
    [
        *((family, "int8") for family in ("gemma", "falcon-7b", "baichuan2-13b", "meta-llama-2")),
        *((family, "int4") for family in ("mixtral", "chatglm3", "yuan-megatron-2x2")),
        ("qwen3", "fp8"),
    ],
)
def test_a_family_rounded_at_load_runs_as_its_rounded_weights_would(
    family, asked, tmp_path, monkeypatch
):
    """In a GPU's formats, whose inputs stay wide."""
    WRITERS[family](tmp_path)
    monkeypatch.setattr(EngineConfig, "has_cpp_kernels", False)
    fused = scores(tmp_path, quantization=asked)
    widen_at_load(monkeypatch)
    assert (fused - scores(tmp_path, quantization=asked)).abs().max() < TOLERANCE
    assert (fused - scores(tmp_path)).abs().max() > 10 * TOLERANCE


def widen_at_load(monkeypatch):
    quantise = CpuKernels.quantise
    monkeypatch.setattr(CpuKernels, "quantise", lambda *arguments: quantise(*arguments).widened())


@pytest.mark.parametrize("family", ["gemma", "falcon-7b", "chatglm3", "yuan-megatron-2x2", "qwen3"])
def test_rounding_inputs_to_bytes_costs_far_less_than_rounding_weights_to_4_bits(
    family, tmp_path, monkeypatch
):
    WRITERS[family](tmp_path)
    fused, whole = scores(tmp_path, quantization="int4"), scores(tmp_path)
    widen_at_load(monkeypatch)
    widened = scores(tmp_path, quantization="int4")
    assert 0 < (fused - widened).norm() < (widened - whole).norm() / 4


@pytest.mark.parametrize("asked", ["int8", "int4", "fp8"])
def test_the_predicted_size_is_the_loaded_size(real_shape, asked):
    with driving(real_shape, quantization=asked, max_model_len=16) as driver:
        decoder = driver.engine.executor.runner.decoder
    predicted = Precision.of(asked, None, rotates=True).weight_bytes(decoder.spec, decoder.shard)
    assert predicted == pytest.approx(decoder.weight_bytes, rel=0.01)  # norms are float32


@pytest.fixture(scope="module")
def real_shape(tmp_path_factory):
    """Whole panels, so that no padding hides an error."""
    sizes = {"vocab_size": 512, "hidden_size": 192, "intermediate_size": 480}
    return write_tiny_llama(tmp_path_factory.mktemp("panels"), **sizes)


@pytest.mark.parametrize("format", FORMATS)
def test_a_published_format_is_read_bit_for_bit_and_matches_transformers(published, format):
    folder, twin = published(format)
    for rows in (ALL, slice(13, 50), slice(0)):
        assert torch.equal(*down_projections(folder, twin, rows))
    expected = oracle_logprobs(twin, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert (scores(folder) - expected).abs().max() < TOLERANCE


@pytest.mark.parametrize(
    ("format", "family"),
    [
        ("awq", "internlm2"),
        ("awq", "chatglm3"),
        ("gptq-act-order", "mixtral"),
        ("gptq", "qwen"),
        ("fp8-block", "yuan"),
        ("fp8-block", "deepseek_v3"),
        ("pack-quantized", "kimi_k25"),
        ("modelopt-mixed", "qwen3_5"),
    ],
)
def test_fused_reordered_and_stacked_matrices(published, format, family):
    folder, twin = published(format, family)
    assert (scores(folder) - scores(twin)).abs().max() < TOLERANCE


def test_ranks_may_cut_through_packed_words_and_blocks_of_scales(published):
    folder, _ = published("gptq-act-order", "qwen3")
    alone = scores(folder, quantization="gptq")
    assert torch.equal(scores(folder, tensor_parallel_size=2, exact=False), alone)


def test_an_older_release_keeps_its_settings_in_a_file_of_their_own(published):
    folder, _ = published("gptq")
    expected = scores(folder)
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    assert torch.equal(scores(folder), expected)


@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("awq", {"zero_point": False}),  # GPTQModel's word for zeros that are all 8
        ("awq", {"version": None, "checkpoint_format": "gemm", "backend": "autoawq"}),
        ("gptq", {"dynamic": {"-:lm_head": {}, "+:.*mlp": {"bits": 4, "mse": 2.4}}}),
        ("gptq", {"desc_act": None, "meta": None}),
        ("compressed-tensor", {"sparsity_config": {"format": "dense"}, "transform_config": {}}),
    ],
    ids=str,
)
def test_settings_that_change_no_weight_are_accepted(published, format, change):
    folder, twin = published(format)
    edit_json(folder / "config.json", quantization_config=FORMATS[format][0] | change)
    assert torch.equal(*down_projections(folder, twin))


def test_blocks_have_transformers_default_size_and_may_have_scales_that_are_exponents(published):
    folder, twin = published("fp8-tensor")
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    tensors = load_file(folder / "model.safetensors")
    codes, scales = tensors[f"{DOWN}.weight"].clone(), torch.tensor([[0.25, 4]])
    stored = {"weight": codes, "weight_scale_inv": scales.to(torch.float8_e8m0fnu)}
    save_file({f"{DOWN}.{kind}": t for kind, t in stored.items()}, folder / "model.safetensors")
    read, _ = down_projections(folder, twin)
    assert torch.equal(read, codes.float() * scales.repeat_interleave(128, dim=1))


def test_gpt_oss_s_stacks_of_mxfp4_are_read(tmp_path):
    folder, twin = tmp_path / "published", tmp_path / "twin"
    for each in folder, twin:
        write_line("gpt_oss", each)
    stored, widened = (load_file(each / "model.safetensors") for each in (folder, twin))
    for name in [name for name in stored if name.endswith("_proj")]:
        codes, scales, weights = mxfp4_of(stored.pop(name).float().mT.contiguous())
        stored |= {f"{name}_blocks": codes.unflatten(2, (-1, 16)), f"{name}_scales": scales}
        widened[name] = weights.mT.contiguous()
    for each, tensors in (folder, stored), (twin, widened):
        save_file({name: it.clone() for name, it in tensors.items()}, each / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected = oracle_logprobs(twin, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert ((alone := scores(folder)) - expected).abs().max() < TOLERANCE
    assert torch.equal(scores(folder, tensor_parallel_size=3), alone)


def test_modelopt_s_settings_may_be_in_a_file_of_their_own(published):
    folder, twin = published("nvfp4-modelopt")
    edit_json(folder / "config.json", quantization_config=None)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert torch.equal(*down_projections(folder, twin))


@pytest.mark.parametrize("format", ["pack-quantized", "mxfp4", "modelopt-mixed"])
def test_a_published_checkpoint_s_size_is_predicted_from_its_config(published, format):
    with driving(folder := published(format)[0], kernels="reference") as driver:
        decoder = driver.engine.executor.runner.decoder
    precision = Precision.of("auto", Checkpoint.open(folder).quantisation)
    predicted = precision.weight_bytes(decoder.spec, decoder.shard)
    assert predicted == pytest.approx(decoder.weight_bytes, rel=0.03)  # norms are float32


@pytest.mark.parametrize(("format", "encoding"), [("awq", "int4"), ("nvfp4-modelopt", "nvfp4")])
def test_dummy_weights_take_the_published_format(published, format, encoding):
    folder, _ = published(format)
    with driving(folder, load_format="dummy") as driver:
        layer = driver.engine.executor.runner.decoder.sublayers[1].block
    assert layer.down.scaling.scheme.encoding == encoding


def test_unsupported_settings_are_refused_by_name(published):
    folder, _ = published("awq")
    assert "already quantised, as awq" in refusal(folder, quantization="int8")
    for format, change, cause in [
        ("awq", {"version": "gemv"}, "version: input should be 'gemm', not 'gemv'"),
        ("awq", {"group_size": 16}, "groups of 16 are not supported"),
        ("awq", {"group_size": 64}, "qzeros has shape (3, 12), but the config implies (2, 12)"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("gptq", {"bits": 3}, "bits: input should be 4 or 8, not 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "not 'marlin'"),
        ("gptq", {"dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic: settings that differ"),
        ("gptq", {"adapter": {"name": "lora", "path": "eora"}}, "adapter: "),
        ("gptq", {}, "qweight has shape"),
        ("awq", {"rotation": "hadamard"}, "rotation: "),
        ("awq", {"pack_dtype": "int16"}, "not 'int16'"),
        ("awq", {"backend": "llm-awq"}, "backend: "),
        ("awq", {"dynamic": {".*mlp": {"group_size": 64}}}, "dynamic: settings that differ"),
        ("gptqmodel-fp8-row", {"format": "float8_e5m2"}, "not 'float8_e5m2'"),
        ("gptqmodel-fp8-row", {"weight_scale_semantics": "log"}, "not 'log'"),
        ("compressed-tensor", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        ("compressed-tensor", {"format": "marlin-24"}, "not 'marlin-24'"),
        ("pack-quantized", {"format": "naive-quantized"}, "integers must be pack-quantized"),
        ("nvfp4-modelopt", {"quant_algo": "NVFP4_AWQ"}, "not 'NVFP4_AWQ'"),
    ]:
        edit_json(folder / "config.json", quantization_config=FORMATS[format][0] | change)
        assert cause in refusal(folder)


def test_awq_cannot_be_made_at_load(tiny_model):
    assert "not quantised as awq" in refusal(tiny_model, quantization="awq")


@pytest.mark.parametrize(
    ("format", "name", "change", "cause"),
    [
        ("gptq", f"{DOWN}.scales", lambda t: t / 0, "scales holds a NaN"),
        ("gptq", f"{DOWN}.g_idx", lambda t: t * 0, "g_idx does not put 64 inputs in each group"),
        ("gptq", f"{DOWN}.bias", lambda t: t + 1, f"such as {DOWN}.bias"),
        ("gptq", f"{DOWN}.qzeros", lambda t: t.float(), "qzeros has the unsupported type"),
        ("gptq", "model.layers.0.mlp.up_proj.g_idx", lambda t: t.flip(0), "the same g_idx"),
        ("gptqmodel-fp8-row", f"{DOWN}.weight_scale_inv", lambda t: t * 0, "has no inverse"),
        ("compressed-tensor", f"{DOWN}.weight_zero_point", torch.ones_like, "weight_zero_point"),
        ("fp8-block", f"{DOWN}.weight", lambda t: (t.float() * torch.nan).to(t.dtype), "a NaN"),
    ],
)
def test_a_faulty_tensor_is_named(published, format, name, change, cause):
    path = published(format)[0] / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: change(tensors[name])}, path)
    assert cause in refusal(path.parent)

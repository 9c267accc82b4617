"""Quantised matrices for the kernels, and checkpoints as their publishers write them.

The packing and the dequantising here follow each format's definition, and share nothing with
Lockstep's loader.
"""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from lockstep.kernels.layout import MXFP4, NVFP4, Scheme
from lockstep.kernels.quantised import Quantised

SCHEMES = [Scheme("int8", 64), Scheme("int4", 32), Scheme("int4", 128), Scheme("fp8", 128)]
FP4_SCHEMES = [MXFP4, NVFP4]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LINEAR = re.compile(r"\.(layers|h)\.\d+\..*(?<!moe\.gate)(?<!mlp\.gate)(?<!in_proj_[ab])\.weight")


def random_matrix(scheme, outputs, inputs, order=None):
    """Any code may occur. Also returns the weights, as float64."""
    groups, group = -(-inputs // scheme.group_size), torch.arange(inputs) // scheme.group_size
    codes = torch.randint(2**scheme.bits, (outputs, inputs), dtype=torch.uint8)
    if scheme.is_fp4:
        return _random_fp4(
            scheme, torch.nn.functional.pad(codes, (0, -inputs % scheme.group_size)), inputs, order
        )
    scales = ((0.5 + torch.rand(outputs, groups)) * inputs**-0.5 / 2**scheme.bits).half()
    if scheme.encoding == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
        zeros, values = None, codes.view(torch.float8_e4m3fn).double()
    else:
        zeros = torch.randint(8 * 2**scheme.bits + 1, (outputs, groups)) / 8
        values = codes.double() - zeros[:, group]
    weights = values * scales[:, group]
    if order is not None:
        weights[:, order] = weights.clone()
    return Quantised.of(scheme, codes, scales, zeros, order), weights


def _random_fp4(scheme, codes, inputs, order):
    kind = torch.float8_e8m0fnu if scheme == MXFP4 else torch.float8_e4m3fn
    scales = (0.25 + torch.rand(len(codes), codes.shape[1] // scheme.group_size)).to(kind)
    of_rows = ((0.5 + torch.rand(len(codes))) * inputs**-0.5 / 8).half().float()
    spread = scales.double().repeat_interleave(scheme.group_size, 1) * of_rows[:, None]
    weights = (E2M1[codes.int()] * spread)[:, :inputs]
    if order is not None:
        weights[:, order] = weights.clone()
    matrix = Quantised.of_fp4(scheme, inputs, _nibbles(codes), scales.view(torch.uint8), of_rows)
    return Quantised(matrix.codes, replace(matrix.scaling, order=order)), weights


def _nibbles(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()


def rows_of(matrix, rows):
    scaling = matrix.scaling
    fields = vars(scaling) | {"scales": scaling.scales[rows]}
    return Quantised(matrix.codes[rows], type(scaling)(**fields))


def _packed(values, bits, fields=None):
    """Along the last axis. Field `i` of a word, from the lowest, holds its value `fields[i]`."""
    fields = fields or range(32 // bits)
    words = np.zeros((len(values), values.shape[1] // len(fields)), np.uint32)
    for field, value in enumerate(fields):
        words |= values[:, value :: len(fields)].astype(np.uint32) << np.uint32(field * bits)
    return torch.from_numpy(words.view(np.int32))


def _integers(weight, bits, group_of):
    """Codes `[inputs, outputs]`, zeros and scales `[groups, outputs]`, and what they stand for."""
    weight, shape = weight.double().numpy().T, (group_of.max() + 1, len(weight))
    random, middle = np.random.default_rng(weight.shape), 2 ** (bits - 1)
    zeros = middle + random.integers(-2, 3, shape)
    extreme = random.random(shape) < 0.1
    zeros[extreme] = random.choice([0, 1, 2**bits - 1], extreme.sum())
    scales = (random.uniform(2, 3, shape) * weight.std() / middle).astype(np.float16)
    codes = (np.rint(weight / scales[group_of]) + zeros[group_of]).clip(0, 2**bits - 1)
    widened = torch.tensor((codes - zeros[group_of]) * scales[group_of]).T
    return codes, zeros, torch.from_numpy(scales), widened


def awq(group_size):
    def convert(weight, _):
        codes, zeros, scales, widened = _integers(
            weight, 4, np.arange(weight.shape[1]) // group_size
        )
        fields = [0, 2, 4, 6, 1, 3, 5, 7]
        words = {"qweight": _packed(codes, 4, fields), "qzeros": _packed(zeros, 4, fields)}
        return words | {"scales": scales}, widened

    settings = {"quant_method": "awq", "version": "GEMM", "zero_point": True, "bits": 4}
    return settings | {"group_size": group_size, "modules_to_not_convert": None}, convert


def gptq(bits, group_size, act_order=False, version="gptq", by_gptqmodel=False):
    def packed_zeros(zeros):
        if version != "gptq":
            return _packed(zeros, bits)
        if by_gptqmodel:
            return _packed(zeros, bits) - _packed(np.ones_like(zeros), bits)
        return _packed((zeros - 1) % 2**bits, bits)

    def convert(weight, name):
        inputs = weight.shape[1]
        group_of = np.arange(inputs) // (group_size if group_size > 0 else inputs)
        if act_order:  # modules that read the same inputs get the same order
            np.random.default_rng([inputs, *map(int, re.findall(r"\.(\d+)\.", name))]).shuffle(
                group_of
            )
        codes, zeros, scales, widened = _integers(weight, bits, group_of)
        return {
            "qweight": _packed(codes.T, bits).T,
            "qzeros": packed_zeros(zeros),
            "scales": scales,
            "g_idx": torch.from_numpy(group_of).int(),
            "bias": torch.zeros(len(weight)).half(),
        }, widened

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False}
    if by_gptqmodel:
        settings["meta"] = {"quantizer": ["optimum:1.24.0", "gptqmodel:2.2.0"]}
    return settings | {"desc_act": act_order, "checkpoint_format": version}, convert


def fp8(strategy, method="compressed-tensors"):
    def convert(weight, _):
        outputs, inputs = weight.shape
        height, width = {
            "tensor": weight.shape,
            "channel": (1, inputs),
            "group": (1, 32),
            "block": (40, 64),
        }[strategy]
        scales = (
            (1 + torch.rand(-(-outputs // height), -(-inputs // width))) * weight.abs().max() / 448
        )
        spread = torch.kron(scales, torch.ones(height, width))[:outputs, :inputs]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        kind = "weight_scale_inv" if (method, strategy) == ("fp8", "block") else "weight_scale"
        scales = scales.reshape(() if method == "fp8" else 1) if strategy == "tensor" else scales
        tensors = {"weight": codes, kind: scales, "input_scale": torch.ones(1)}
        if method == "compressed-tensors":  # its early releases saved zeros that say nothing
            tensors["weight_zero_point"] = torch.zeros_like(scales, dtype=codes.dtype)
        return tensors, codes.float() * spread

    block = [40, 64] if strategy == "block" else None
    if method == "fp8":
        return {"quant_method": method, "fmt": "e4m3", "weight_block_size": block}, convert
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": block}
    weights["group_size"] = 32 if strategy == "group" else None
    return {
        "quant_method": method,
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }, convert


def fp8_by_gptqmodel(strategy):
    """Its `weight_scale_inv` is what the weights were multiplied by. These invert exactly."""

    def convert(weight, _):
        shape = (len(weight), 1) if strategy == "row" else ()
        gains = 2 ** ((448 / weight.abs().max()).log2().floor() - torch.randint(3, shape))
        codes = (weight * gains).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": gains.squeeze()}, codes.float() / gains

    settings = {"quant_method": "fp8", "format": "float8_e4m3fn", "bits": 8, "group_size": -1}
    scales = {"weight_scale_method": strategy, "weight_scale_semantics": "inverse"}
    return settings | scales, convert


def _compressed(format, weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def pack_quantized(bits, group_size, symmetric=True, act_order=False):
    def convert(weight, name):
        inputs = weight.shape[1]
        group_of = np.arange(inputs) // (group_size or inputs)
        if act_order:
            np.random.default_rng(inputs).shuffle(group_of)
        codes, zeros, scales, widened = _integers(weight, bits, group_of)
        tensors = {
            "weight_packed": _packed(codes.T, bits),
            "weight_scale": scales.T,
            "weight_shape": torch.tensor(weight.shape),
        }
        if symmetric:
            widened = torch.tensor((codes - 2 ** (bits - 1)) * scales.numpy()[group_of]).T
        else:
            tensors["weight_zero_point"] = _packed(zeros, bits).T
        if act_order:
            tensors["weight_g_idx"] = torch.from_numpy(group_of).int()
        return tensors, widened

    weights = {"type": "int", "num_bits": bits, "group_size": group_size, "symmetric": symmetric}
    weights |= {"strategy": "group" if group_size else "channel", "actorder": act_order and "group"}
    return _compressed("pack-quantized", weights), convert


def e2m1(weight, spread):
    """The nearest codes, two to a byte, and what they stand for."""
    codes = (weight[..., None] / spread[..., None] - E2M1).abs().argmin(-1)
    return _nibbles(codes), E2M1[codes] * spread


def mxfp4_of(weight):
    exponents = (weight.unflatten(-1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
    codes, widened = e2m1(weight, exponents.exp2().repeat_interleave(32, -1))
    return codes, (exponents + 127).byte(), widened


def mxfp4():
    def convert(weight, _):
        codes, scales, widened = mxfp4_of(weight)
        return {"weight_packed": codes, "weight_scale": scales}, widened

    return _compressed(
        "mxfp4-pack-quantized", {"type": "float", "num_bits": 4, "group_size": 32}
    ), convert


def nvfp4(method):
    def convert(weight, name):
        whole = 2 ** (weight.abs().max() / 6 / 448).log2().ceil() * (1 + len(name) % 3)
        scales = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / 6 / whole).to(torch.float8_e4m3fn)
        if method != "modelopt":
            whole = 1 / (stored := 1 / whole)
        codes, widened = e2m1(weight, (scales.float() * whole).repeat_interleave(16, 1))
        if method == "modelopt":
            return {
                "weight": codes,
                "weight_scale": scales,
                "weight_scale_2": whole,
                "input_scale": torch.ones(()),
            }, widened
        globals_ = {"weight_global_scale": stored[None], "input_global_scale": torch.ones(1)}
        return {"weight_packed": codes, "weight_scale": scales} | globals_, widened

    if method == "modelopt":
        return {"quant_method": method, "quant_algo": "NVFP4", "ignore": ["lm_head"]}, convert
    weights = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
    return _compressed("nvfp4-pack-quantized", weights), convert


def modelopt_mixed():
    """NVFP4 in the MLPs, and FP8 elsewhere."""
    four, eight = nvfp4("modelopt")[1], fp8("tensor", "fp8")[1]
    modules = {"model.layers.*.mlp": "W4A16_NVFP4", "model.layers.*.self_attn": "FP8"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in modules.items()}
    settings = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    return settings, lambda weight, name: (four if ".mlp." in name else eight)(weight, name)


def publish(folder, twin, settings, convert):
    """Quantises `folder`'s layers in place. `twin` gets the same weights as float32."""
    if (pickled := folder / "pytorch_model.bin").exists():
        save_file(torch.load(pickled), folder / "model.safetensors")
    shutil.copytree(folder, twin)
    plain = load_file(twin / "model.safetensors")
    stored, widened = dict(plain), dict(plain)
    for name, weight in plain.items():
        if weight.dim() == 2 and LINEAR.search(name):
            tensors, widened[name] = convert(stored.pop(name).float(), name)
            stored = {name.removesuffix("weight") + kind: t for kind, t in tensors.items()} | stored
    save_file({name: t.contiguous() for name, t in stored.items()}, folder / "model.safetensors")
    widened = {name: t.to(torch.float32, copy=True).contiguous() for name, t in widened.items()}
    save_file(widened, twin / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))

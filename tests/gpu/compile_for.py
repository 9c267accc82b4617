"""Compiles every kernel that a model's steps launch, with no GPU. Prints a JSON line for each.

usage: compile_for.py CAPABILITY SHAPE RANKS DTYPE

The steps are the engine's own rehearsal, run on meta tensors. Those hold no data, so this also
fails if launching a step ever reads a value back from the device. It is a script because Triton
decides once, on import, whether to compile or to interpret.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lockstep.cli.bench.shapes import SHAPES
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.device import Device
from lockstep.engine.executor import Executor
from lockstep.engine.families.llama import Llama
from lockstep.engine.limits import ModelLimits
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.loading import load_weights
from lockstep.engine.model.shard import Shard
from lockstep.engine.parallel.channel import Channel
from lockstep.engine.rehearsal import rehearse
from lockstep.engine.runner import Runner
from lockstep.engine.sampler import Sampler
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.kernels.cuda import rowwise
from lockstep.kernels.cuda.kernels import TritonKernels
from lockstep.kernels.interface import Batch, Matrix, Norm, Routing
from lockstep.kernels.layout import Heads, Scheme
from lockstep.kernels.quantised import Quantised
from support.engines import request

META = torch.device("meta")


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


class MetaDevice(Device):
    def __init__(self):
        self.torch = META

    def upload(self, values, dtype=torch.int32):
        return super().upload(values, dtype).to(META)


class MetaTensors:
    unread = frozenset()

    def __contains__(self, name):
        return False

    def read(self, name, shape, rows, columns, dtype):
        return torch.empty(shape, device=META)[rows]


class CompilingKernels(TritonKernels):
    def __init__(self, dtype):
        super().__init__(META, dtype)
        self.compiled = {}

    def launch(self, *launches):
        for launch in launches:
            kernel = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
            self.compiled[kernel.hash] = (kernel, launch.constants)

    def record(self, operations):
        operations()
        return operations


def compile_model(kernels, shape, ranks):
    spec = replace(Llama(**SHAPES[shape]).spec(), layers=1)
    config, context = EngineConfig(model=shape, device="cuda"), spec.context_length
    shard = Shard.of(spec, 0, ranks)
    weights = load_weights(MetaTensors(), spec, shard, kernels, None, context)
    decoder = Decoder(spec, shard, weights, kernels)
    runner = Runner(decoder, MetaDevice(), config, context)
    runner.allocate_cache(100_000, kernels.activation_type)
    limits = ModelLimits(spec.vocabulary_size, context, frozenset())
    tokenizer = SimpleNamespace(token_count=spec.vocabulary_size, control_tokens={})
    sampler = Sampler(kernels, MetaDevice(), limits, config.max_num_seqs, tokenizer)
    executor = Executor(runner, sampler, Channel())
    rehearse(executor, config, context)

    rehearsed, scheduler = len(kernels.compiled), Scheduler(config, limits, 100_000)
    for number, length in enumerate([1, 2, 3, 16, 50, 100, 333, 5000] * 3 + [1] * 200):
        scheduler.add(
            request([number] * length, logprobs=number % 3 or None, repetition_penalty=1.1)
        )
        assert not any(output.error for output in executor.launch(scheduler.plan()).outputs)
    assert len(kernels.compiled) == rehearsed, "serving would compile what the rehearsal did not"


def compile_the_rest(kernels):
    """What those models do not use: the other families' operations, and `--no-exact`."""

    def empty(*shape, dtype=kernels.activation_type):
        return torch.empty(shape, dtype=dtype, device=META)

    places, slopes = empty(4, dtype=torch.int32), empty(8, dtype=torch.float32)
    for size in (80, 256):
        heads = Heads(queries=8, key_values=2, size=size, group_size=4, window=4096)
        qkv, cache = empty(4, heads.qkv_width), empty(9, *kernels.cache_block_shape(heads))
        for starts in (None, places):
            batch = Batch(places, places, empty(4, 512, dtype=torch.int32), starts)
            kernels.rope_and_cache(
                qkv,
                empty(9, size, dtype=torch.float32),
                heads,
                batch,
                cache,
                Norm(empty(2 * size, dtype=torch.float32), 1e-6),
            )
            kernels.attend(qkv, heads, batch, cache, empty(4, 8 * size), slopes)
    x = empty(4, 4096)
    vector = empty(4096, dtype=torch.float32)
    kernels.norm(x, Norm(vector, 1e-5, shift=vector), x, addend=x)
    kernels.linear(x, Matrix(empty(4096, 4096), 4096, bias=vector), x, "gelu")
    kernels.gated_linear(x, Matrix(empty(8192, 4096), 4096), x, "gelu_tanh")
    kernels.pair_with_previous(x, batch, empty(9, 8192), empty(4, 8192))
    for tokens in (1, 64, 4096):
        routing = Routing(
            empty(tokens, 2, dtype=torch.int32), empty(tokens, 2, dtype=torch.float32)
        )
        stream, expanded, results = (
            empty(tokens, 4096),
            empty(2 * tokens, 14_336),
            empty(2 * tokens, 4096),
        )
        kernels.route(empty(tokens, 8, dtype=torch.float32), routing)
        kernels.expert_linear(
            stream, Matrix(empty(8, 28_672, 4096), 14_336), routing, expanded, "silu"
        )
        kernels.expert_linear(
            expanded, Matrix(empty(8, 4096, 14_336), 4096), routing, results, None
        )
        kernels.add_experts(results, routing, stream)
    kernels.launch(rowwise.gate(empty(4, 8192), x, "silu"))


def compile_quantised(kernels):
    """Each variant of the product that the 8B shape's QKV takes, and the int8 cache."""

    def empty(*shape, dtype=kernels.activation_type):
        return torch.empty(shape, dtype=dtype, device=META)

    places = empty(4, dtype=torch.int32)
    for scheme in (Scheme("int8", 64), Scheme("int4", 128), Scheme("fp8", 128)):
        codes, scales = empty(6144, 4096, dtype=torch.uint8), empty(6144, 4096 // scheme.group_size)
        weights = kernels.pack([Quantised.of(scheme, codes, scales)])
        for rows in (1, 64, 4096):
            kernels.linear(empty(rows, 4096), weights, empty(rows, 6144))
        kernels.embed(places, weights, 0, empty(4, 4096))
    heads = Heads(queries=32, key_values=8, size=128, group_size=4)
    qkv = empty(4, heads.qkv_width)
    cache = empty(9, *kernels.cache_block_shape(heads, torch.int8), dtype=torch.int8)
    for starts in (None, places):
        batch = Batch(places, places, empty(4, 512, dtype=torch.int32), starts)
        kernels.rope_and_cache(qkv, empty(9, 128, dtype=torch.float32), heads, batch, cache)
        kernels.attend(qkv, heads, batch, cache, empty(4, 4096))


def describe(kernel, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.check_output(command, text=True)
    products = re.findall(r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+)", kernel.asm["ptx"])
    ir = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (.+)$", ir, re.MULTILINE))
    reductions = re.findall(r"\}\) : \(tensor<(\w+), (#\w+)>\)", ir)
    return {
        "reductions": sorted({f"{shape} {layouts[name]}" for shape, name in reductions}),
        "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", ir))),
        "name": kernel.name,
        "constants": constants,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": sorted({".".join(each) for each in products}),
    }


if __name__ == "__main__":
    capability, shape, ranks, dtype = sys.argv[1:]
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    kernels = CompilingKernels(getattr(torch, dtype))
    if shape in SHAPES:
        compile_model(kernels, shape, int(ranks))
    elif shape == "quantised":
        compile_quantised(kernels)
    else:
        compile_the_rest(kernels)
    for compiled in kernels.compiled.values():
        print(json.dumps(describe(*compiled)))

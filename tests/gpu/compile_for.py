"""Compiles kernels with no GPU, each distinct one once for a target. Prints a JSON line for each.

usage: compile_for.py CAPABILITY:GROUP,GROUP,...[:KERNEL,KERNEL,...] ...

It is a script because Triton decides once, on import, whether to compile or to interpret, and so
that `$PYTHONPATH` can choose the version.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

from lockstep.engine.loading.lora import AdapterSlots, Place
from lockstep.engine.worker.warm_up import warm_up
from lockstep.kernels.cuda import matmul_kernels, rowwise
from lockstep.kernels.cuda.launch import Launch
from lockstep.kernels.interface import FP8_CACHE
from lockstep.kernels.layout import MXFP4, NVFP4, Heads, RecurrentHeads, Scheme
from lockstep.kernels.operands import Batch, LatentCache, Matrix, Norm, Recurrence, Router, Routing
from lockstep.kernels.quantised import Quantised
from support import sass
from support.engines import request
from support.tracing import META, TracedEngine, TracingKernels

SCHEMES = [Scheme("int8", 64), Scheme("int4", 128), Scheme("fp8", 128)]


class AbsentGpu:
    """Triton keeps a cache for each device, so each target is a device of its own."""

    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: capability


def compiled(launch):
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


integers, floats = partial(empty, dtype=torch.int32), partial(empty, dtype=torch.float32)


def warmed_up(kernels):
    """What start-up launches under a limit of 131,072 tokens."""
    engine = TracedEngine("8b", kernels, layers=1)
    warm_up(engine.runner, engine.sampler, engine.config, engine.context)
    return engine


def served(kernels):
    """The same, with proof that serving launches no other variant."""
    engine = warmed_up(kernels)
    warmed = kernels.trace
    known = {compiled(launch).hash for launch in warmed.launches}
    for number, length in enumerate([1, 2, 3, 16, 50, 100, 333, 1500, 5000] * 2 + [1] * 200):
        settings = {"logprobs": number % 3 or None, "min_tokens": number % 2, "top_p": 0.9}
        engine.scheduler.add(request([number] * length, repetition_penalty=1.1, **settings))
        if number < 20 or number % 20 == 0:
            launches = engine.launch(engine.scheduler.plan()).launches
            late = [each.constants for each in launches if compiled(each).hash not in known]
            assert not late, f"serving would compile what warm-up did not: {late}"
    kernels.trace = warmed


def attention(kernels, heads, cache_type=torch.bfloat16, norm=None, slopes=None, sinks=None):
    dtype = kernels.activation_type
    qkv, places = empty(4, heads.qkv_width, dtype=dtype), integers(4)
    cache = empty(9, *kernels.cache_block_shape(heads, cache_type), dtype=cache_type)
    batch = kernels.plan_attention(heads, Batch(places, places, integers(4, 8192), places))
    kernels.rope_and_cache(qkv, floats(9, heads.size), heads, batch, cache, norm)
    out = empty(4, heads.queries * heads.size, dtype=dtype)
    kernels.attend(qkv, heads, batch, cache, out, slopes, sinks)


def quantised_matrix(scheme, outputs, inputs):
    codes = empty(outputs, inputs, dtype=torch.uint8)
    return Quantised.of(scheme, codes, empty(outputs, inputs // scheme.group_size))


def quantised(kernels):
    for scheme in SCHEMES:
        weights = kernels.pack([quantised_matrix(scheme, 6144, 4096)])
        for rows in (1, 64, 4096) if scheme.encoding == "int4" else (1, 4096):
            kernels.linear(empty(rows, 4096), weights, empty(rows, 6144))


def experts(kernels):
    """512 of them, plain and quantised, on each tile."""
    codes = kernels.pack([quantised_matrix(SCHEMES[1], 1024, 2048)])
    stacks = (
        Matrix(empty(512, 1024, 2048), 512),
        codes.map(lambda one: one.new_empty(512, *one.shape)),
    )
    for tokens in (1, 2048, 4096):
        routing = Routing(integers(tokens, 10), floats(tokens, 10))
        kernels.route(floats(tokens, 512), routing)
        routing = kernels.group_by_expert(routing, 512)
        for stack in stacks:
            x, expanded = empty(tokens, 2048), empty(10 * tokens, 512)
            kernels.expert_linear(x, stack, routing, expanded, "silu", gated=True)
        kernels.sum_experts(empty(10 * tokens, 2048), routing, x, adds=True)


def ranks(kernels):
    """What one of eight ranks adds on the 70B shape, with the norm as a lone rank would run it."""
    down = Matrix(empty(1024, 28_672), 1024)
    kernels.embed(integers(4), Matrix(empty(16_032, 8192), 16_032), 0, empty(8, 4, 1024))
    for width, size, share in (8192, 8, 1024), (8192, 3, 2752), (1100, 4, 288):
        for stream in (empty(4, width), empty(size, 4, share)):
            kernels.norm(stream, Norm(floats(width), 1e-5), empty(4, width))
    for rows in (1, 64, 4096):
        kernels.add_linear(empty(8, rows, 3584), down, empty(rows, 1024))


def others(kernels):
    """The other families' operations, float16, the int8 cache and `--no-exact`."""
    heads = Heads(queries=8, key_values=2, size=256, group_size=4, window=4096)
    attention(kernels, heads, norm=Norm(floats(2 * heads.size), 1e-6), slopes=floats(8))
    attention(kernels, Heads(queries=8, key_values=1, size=80, group_size=8), torch.int8)
    x, vector = empty(4, 4096), floats(4096)
    kernels.embed(integers(4), kernels.pack([quantised_matrix(SCHEMES[0], 64, 4096)]), 0, x)
    kernels.norm(x, Norm(vector, 1e-5, shift=vector), x, addend=x)
    kernels.linear(x, Matrix(empty(4096, 4096), 4096, bias=vector), x, "gelu")
    kernels.gated_linear(x, Matrix(empty(8192, 4096), 4096), x, "gelu_tanh")
    batch = Batch(integers(4), integers(4), integers(4, 512))
    kernels.pair_with_previous(x, batch, empty(9, 8192), empty(4, 8192))
    kernels.launch(rowwise.gate(empty(4, 8192), x, "silu"))

    kernels.activation_type, halves = torch.float16, partial(empty, dtype=torch.float16)
    attention(kernels, Heads(queries=32, key_values=8, size=64, group_size=4), torch.float16)
    for rows in (1, 4096):
        kernels.linear(halves(rows, 2048), Matrix(halves(3072, 2048), 3072), halves(rows, 3072))


def lines(kernels):
    """What gpt-oss, Gemma 4, DeepSeek-V3, Qwen3.5, Nemotron 3 and towers add, at real sizes."""
    attention(kernels, Heads(64, 8, 64, 8, window=128, softcap=50.0), FP8_CACHE, sinks=floats(64))
    attention(kernels, Heads(16, 2, 512, 8, scale=1.0), norm=Norm(floats(3 * 512), 1e-6))
    places, heads = integers(4), Heads(16, 1, 512, 16, scale=0.1)
    batch = Batch(places, places, integers(4, 8192), places, None, places, places)
    cache, rotated = LatentCache(empty(9, 16, 512), empty(9, 16, 64)), empty(4, 16 * 64)
    norm, x = Norm(floats(512), 1e-6), empty(4, 16 * 512)
    kernels.rope_and_cache_latent(rotated, empty(4, 576), norm, floats(9, 64), batch, cache)
    kernels.attend_latent(x, rotated, heads, kernels.plan_attention(heads, batch), cache, x)

    ahead, heads = replace(batch, last_keys=places, rope_positions=places), Heads(16, 16, 72, 1)
    qkv, cache = empty(4, heads.qkv_width), empty(9, *kernels.cache_block_shape(heads))
    kernels.rope_and_cache(qkv, floats(9, 72), heads, ahead, cache)
    kernels.attend(qkv, heads, kernels.plan_attention(heads, ahead), cache, empty(4, 16 * 72))

    each = floats(64)
    for heads, skip in (
        (RecurrentHeads(16, 48, 128, 128, 3), None),
        (RecurrentHeads(8, 64, 128, 64, 8), each),
    ):
        qkv, width = empty(4, heads.qkv_width), heads.qkv_width
        kernels.causal_conv(qkv, floats(4, width), floats(width), batch, floats(9, 3 * width), qkv)
        recurrence = Recurrence(heads, each, each, skip)
        kernels.linear_attention(
            qkv, floats(4, 96), recurrence, batch, floats(9, heads.state_width), x
        )
    kernels.norm(x, Norm(floats(16 * 512), 1e-6, groups=16), x)
    kernels.apply_gate(x, x, "sigmoid")
    kernels.softcap(floats(4, 262_144), 30.0)

    router = Router(True, bias=floats(256), scales=floats(256), groups=8, chosen_groups=4)
    for scheme, tokens in (MXFP4, 1), (NVFP4, 1), (MXFP4, 4096):
        kernels.route(
            floats(tokens, 256), routing := Routing(integers(tokens, 8), floats(tokens, 8)), router
        )
        codes, scales = (
            empty(5760, 2880 // each, dtype=torch.uint8) for each in (2, scheme.group_size)
        )
        one = kernels.pack([Quantised.of_fp4(scheme, 2880, codes, scales, floats(5760))])
        stack = replace(one, bias=floats(5760)).map(lambda it: it.new_empty(256, *it.shape))
        routing, out = kernels.group_by_expert(routing, 256), empty(8 * tokens, 2880)
        kernels.expert_linear(empty(tokens, 2880), stack, routing, out, "swigluoai", gated=True)


def adapters(kernels):
    """Eight slots of rank 64 on the 8B shape's fused matrices, and on experts."""
    slots = AdapterSlots.empty(kernels, 8, 64)
    qkv = [[Place("", (outputs, 4096)) for outputs in (4096, 1024, 1024)]]
    fused = slots.added_to(Matrix(empty(6144, 4096), 6144), qkv)
    stack = slots.added_to(Matrix(empty(32, 1536, 4096), 768), [[Place("", (768, 4096))] * 2] * 32)
    for rows in (1, 256, 4096):
        adapted, x = kernels.with_adapters(integers(rows)), empty(rows, 4096)
        adapted.linear(x, fused, empty(rows, 6144))
        routing = adapted.group_by_expert(Routing(integers(rows, 8), floats(rows, 8)), 32)
        adapted.expert_linear(x, stack, routing, empty(8 * rows, 768), "silu", gated=True)


def unfixed(kernels):
    """Quantised matmuls with their wait taken out, to show that the hazard can be seen."""
    weights = kernels.pack([quantised_matrix(SCHEMES[1], 6144, 4096)])
    for rows in (1, 4096):
        kernels.linear(empty(rows, 4096), weights, empty(rows, 6144))
    kernel = triton.jit(do_not_specialize=["experts", "rows"])(matmul_kernels.matmul.fn)
    kernel._unsafe_update_src(kernel.src.replace("await_dot(partial)", "partial"))
    launches = kernels.trace.launches
    launches[:] = [Launch(kernel, each.grid, each.arguments, each.constants) for each in launches]


GROUPS = {
    each.__name__: each
    for each in (warmed_up, served, ranks, quantised, experts, others, lines, adapters, unfixed)
}


def main_loop(ptx):
    """The instructions that load ahead, or fence such loads, in each iteration."""
    opcodes = " ".join(each.opcode for each in sass.main_loop(sass.parse(ptx)))
    kinds = r"cp\.async\.bulk\.tensor|cp\.async(?=\.c[ag])|fence\.proxy\.async"
    return sorted(set(re.findall(kinds, opcodes)))


def describe(kernel, launch):
    ptx, ir, tools = kernel.asm["ptx"], kernel.asm["ttgir"], triton.knobs.nvidia
    dots = re.findall(r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+)|\b(tcgen05\.mma)\S*kind::(\w+)", ptx)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        run = partial(subprocess.check_output, text=True, stderr=subprocess.DEVNULL)
        usage = run([tools.cuobjdump.path, "--dump-resource-usage", binary.name])
        spilled_bytes = int(re.search(r"STACK:(\d+)", usage)[1])
        is_telling = "wgmma" in ptx or (dots and spilled_bytes)  # disassembly is slow
        code = sass.parse(run([tools.nvdisasm.path, "-c", binary.name])) if is_telling else []
    layouts = dict(re.findall(r"^(#\w+) = (.+)$", ir, re.MULTILINE))
    sums = re.findall(r"arith\.addf[^}]*?\}\) : \(tensor<(\w+), (#\w+)>\)", ir)
    types = [getattr(each, "dtype", None) for each in launch.arguments]
    return {
        "name": kernel.name,
        "constants": launch.constants,
        "has_descriptor": any(hasattr(each, "block_shape") for each in launch.arguments),
        "has_8_bit_cache": kernel.name == "attend" and not types[2].is_floating_point,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": spilled_bytes,
        "spills_in_main_loop": sum(each.has("STL", "LDL") for each in sass.main_loop(code)),
        "sum_layouts": sorted({f"{shape} {layouts[name]}" for shape, name in sums}),
        "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", ir))),
        "dots": sorted({".".join(filter(None, each)) for each in dots}),
        "main_loop": main_loop(ptx),
        "buffers": max(
            map(int, re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d)x\d\d+x\d\d", ir)),
            default=0,
        ),
        "has_left_registers": any(each.left_operand for each in code),
        "hazards": sass.wgmma_hazards(code),
        "is_serialised": sass.is_serialised(code),
    }


def report(capability, groups, names=None):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    seen = set()
    for group in groups.split(","):
        kernels = TracingKernels(capability=int(capability))
        GROUPS[group](kernels)
        place = {"triton": triton.__version__, "capability": int(capability), "group": group}
        for launch in kernels.trace.launches:
            is_wanted = not names or launch.kernel.__name__ in names.split(",")
            if is_wanted and (kernel := compiled(launch)).hash not in seen:
                seen.add(kernel.hash)
                print(json.dumps(place | describe(kernel, launch)), flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        report(*argument.split(":"))

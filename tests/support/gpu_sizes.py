"""The GPU benchmark and `doctor --gpu`, shrunk to what Triton's interpreter can run."""

from dataclasses import replace

from lockstep.cli.bench.gpu.shapes import SHAPES
from lockstep.cli.bench.gpu.workloads import WORKLOADS
from lockstep.cli.doctor.gpu.sizes import Sizes
from lockstep.engine.config import EngineConfig

SHAPE = SHAPES["8b"] | {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}
ENGINE = EngineConfig(
    model="unset",
    device="cpu",
    kernels="triton",
    dtype="float16",
    load_format="dummy",
    max_num_seqs=8,
    max_num_batched_tokens=64,
    kv_cache_tokens=1024,
)
SMALL_WORKLOADS = {
    name: replace(
        workload,
        streams=min(workload.streams, 2),
        prompt_tokens=3,
        output_tokens=min(workload.output_tokens, 6),
        long_prompt_tokens=min(workload.long_prompt_tokens, 9),
        arriving_tokens=min(workload.arriving_tokens, 4),
    )
    for name, workload in WORKLOADS.items()
}
BENCHMARK = {"shapes": {"tiny": SHAPE}, "rounds": 1, "card_side": 64, "kernel_rows": (1, 20)}
SIZES = Sizes(
    ENGINE,
    vocabulary=300,
    experts=6,
    tokens=18,
    reply_tokens=3,
    crowds=(1,),
    model=SHAPE,
    soak_shape=(64, 600),
    soak_rows=(1, 70),
    soak_repeats=1,
    benchmark=BENCHMARK
    | {"workloads": {"top-p-1": SMALL_WORKLOADS["top-p-1"]}, "profiled": ("top-p-1",)},
)

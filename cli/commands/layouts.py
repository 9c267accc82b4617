"""Proposes how to lay a model out on some GPUs, or checks a layout that is given."""

import re
from typing import TYPE_CHECKING

from lockstep.deployments.config import ModelConfig
from lockstep.engine.config import MAX_RANKS
from lockstep.engine.devices.host import Memory
from lockstep.engine.errors import LockstepError, StartupError

if TYPE_CHECKING:
    from lockstep.engine.families.spec import ModelSpec
    from lockstep.engine.loading.precision import Precision

_USEFUL_CACHE_TOKENS = 65_536  # for a batch of replies


def propose_layout(
    gpus: str, config: ModelConfig, spec: "ModelSpec", precision: "Precision"
) -> tuple[ModelConfig, str]:
    """The settings, and their flags. Unless given, it is the fewest GPUs with a useful cache."""
    from lockstep.engine.worker import memory as sizing

    nodes, per_node, memory = _parse(gpus)
    config = config.model_copy(update={"device": "cuda"})
    sizing.context_length(config, spec)  # which refuses one that is too long
    least = sizing.smallest_layout(config, spec, memory, precision, per_node)
    if not least:
        raise LockstepError("no layout fits GPUs of this size: try a --quantization")
    if config.model_fields_set & {"tensor_parallel_size", "pipeline_parallel_size"}:
        sizing.require_fit_on_gpu(config, spec, memory, precision, per_node)
        candidates = [config]
    else:
        tokens = max(_USEFUL_CACHE_TOKENS, config.max_model_len or 0)
        roomy = config.model_copy(update={"kv_cache_tokens": tokens})
        candidates = [
            sizing.smallest_layout(roomy, spec, memory, precision, per_node) or least,
            least,
        ]
    for layout in candidates:
        flags, spare = sizing.layout_flags(layout), nodes * per_node
        flags += " --enable-expert-parallel" * layout.enable_expert_parallel
        flags += f" --max-model-len {layout.max_model_len}" * bool(layout.max_model_len)
        flags += f" --quantization {layout.quantization}" * (layout.quantization != "auto")
        if pool := layout.prefill_pool:
            pool = pool.model_copy(update={"kv_cache_tokens": None})
            try:
                sizing.require_fit_on_gpu(pool, spec, memory, precision, per_node)
            except StartupError as error:
                raise StartupError(str(error).replace("--tp", "--prefill-tp")) from error
            flags += f" --prefill-replicas 1 --prefill-tp {pool.tensor_parallel_size}"
            spare = spare - pool.world_size if _replicas(pool, nodes, per_node) else 0
        if replicas := min(_replicas(layout, nodes, per_node), spare // layout.world_size):
            return layout, f"{flags} --replicas {replicas}"
    raise LockstepError(
        f"{flags} does not fit {nodes} node(s) of {per_node} GPU(s): "
        f"the least that holds the model is {sizing.layout_flags(least)}, "
        f"on {least.pipeline_parallel_size} such node(s)"
    )


def _replicas(layout: ModelConfig, nodes: int, per_node: int) -> int:
    """Only a lone stage may span nodes."""
    if layout.pipeline_parallel_size == 1 and layout.world_size > per_node:
        return nodes * per_node // layout.world_size
    return nodes * (per_node // layout.tensor_parallel_size) // layout.pipeline_parallel_size


def _parse(gpus: str) -> tuple[int, int, Memory]:
    count = r"([1-9]\d{0,3})"
    parts = re.fullmatch(rf"(?:{count}x)?{count}x{count}(?:gi?b?)?", gpus.strip(), re.ASCII)
    if not parts or int(parts[2]) > MAX_RANKS:
        raise LockstepError("--gpus must be like 8x80, or for two such nodes, 2x8x80")
    size_bytes = int(parts[3]) * 2**30
    return int(parts[1] or 1), int(parts[2]), Memory(size_bytes, size_bytes)

"""Tells whether two engines give the same bits, so that one can continue the other's reply."""

from collections.abc import Iterable, Mapping
from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lockstep.engine.checkpoint.checksums import checksum, checksum_of_all
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.kernels.cpu._native import SOURCE_DIGEST

# Any other setting, such as one added later, is taken to change the results.
_SEEN_IN_THE_FILES = {
    *("hf_overrides", "model", "revision", "tokenizer"),
    *("language_model_only", "mm_processor_kwargs", "runner"),
}
_CHANGE_NO_BIT = {
    "draft_model",
    "enable_expert_parallel",
    "enable_lora",
    "enable_prefix_caching",
    "enable_weight_updates",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_share",
    "kv_cache_tokens",
    "kv_offloading_size",
    "lora_modules",
    "max_lora_rank",
    "max_loras",
    "max_num_batched_tokens",
    "max_num_seqs",
    "mtp",
    "num_speculative_tokens",
    "pipeline_parallel_size",
    "prompt_lookup",
    "shared_memory",
    "step_timeout",
    "tensor_parallel_size",
    "threads",
}


@cache
def build_id() -> str:
    """A digest of Lockstep's source: a version number would not tell two commits apart."""
    package = Path(__file__).parents[2]
    sources = (path for part in sorted(package.iterdir()) for path in sorted(part.rglob("*.py")))
    versions = " ".join(
        [*map(version, ["lockstep-serve", "torch", "pillow"]), SOURCE_DIGEST]
    ).encode()
    return _digest([versions, *map(Path.read_bytes, sources)])


def fingerprint(config: EngineConfig, checkpoint: Checkpoint, device_kind: str) -> str:
    """A digest of all that decides an engine's bits, but for its weights, which may change.

    It leaves out how far free memory shortened the context: routing compares that by reply.
    """
    telling = EngineConfig.model_fields.keys() - _SEEN_IN_THE_FILES - _CHANGE_NO_BIT
    tokenizer = checkpoint.tokenizer
    facts = [
        build_id(),
        device_kind,
        config.model_dump_json(include=telling),
        checkpoint.spec,
        checkpoint.quantisation,
        sorted(checkpoint.end_tokens),
        sorted(tokenizer.control_tokens.items()),
        checksum(checkpoint.tokenizer_file),
    ]
    return _digest(repr(fact).encode() for fact in facts)


def weight_version(config: EngineConfig, checkpoint: Checkpoint) -> str:
    return (
        "dummy"
        if config.load_format == "dummy"
        else checksum_of_all(checkpoint.format.weight_files())
    )


def base_id(settings: Mapping[str, Any]) -> str:
    """Names the checkpoint that a model's settings start from."""
    return _digest(repr(settings[name]).encode() for name in ("model", "revision", "hf_overrides"))


def _digest(parts: Iterable[bytes]) -> str:
    return blake2b(b"\0".join(parts), digest_size=8).hexdigest()

"""Tells whether two engines give the same bits, so that one can continue the other's reply."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.kernels.cpu._native import SOURCE_DIGEST

_SAMPLES_PER_FILE = 16
_SAMPLE_BYTES = 4096

# Any other setting, such as one added later, is taken to change the results.
_SEEN_IN_THE_FILES = {"model", "revision", "tokenizer"}
_CHANGE_NO_BIT = {
    "draft_model",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_share",
    "kv_cache_tokens",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_speculative_tokens",
    "prompt_lookup",
    "shared_memory",
    "step_timeout",
    "tensor_parallel_size",
    "threads",
}


@cache
def build_id() -> str:
    """A version number alone would not tell two commits apart."""
    package = Path(__file__).parents[1]
    sources = (path for part in sorted(package.iterdir()) for path in sorted(part.rglob("*.py")))
    versions = f"{version('lockstep-serve')} {version('torch')} {SOURCE_DIGEST}".encode()
    return _digest([versions, *map(Path.read_bytes, sources)])


def fingerprint(config: EngineConfig, checkpoint: Checkpoint, device_kind: str) -> str:
    telling = EngineConfig.model_fields.keys() - _SEEN_IN_THE_FILES - _CHANGE_NO_BIT
    facts = [
        build_id(),
        device_kind,
        config.model_dump_json(include=telling),
        repr(checkpoint.spec),
    ]
    files = [] if config.load_format == "dummy" else checkpoint.format.weight_files()
    samples = (sample for file in [checkpoint.tokenizer_file, *files] for sample in _samples(file))
    return _digest([*map(str.encode, facts), *samples])


def _samples(path: Path) -> Iterator[bytes]:
    """Reading whole files would take minutes, and training leaves no part of one unchanged."""
    with path.open("rb") as file:
        size = path.stat().st_size
        for index in range(_SAMPLES_PER_FILE):
            yield os.pread(file.fileno(), _SAMPLE_BYTES, size * index // _SAMPLES_PER_FILE)


def _digest(parts: Iterable[bytes]) -> str:
    return blake2b(b"\0".join(parts), digest_size=8).hexdigest()

"""The MODEL of a benchmark: what its peers and its ceiling need to know."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lockstep.cli.bench.workloads import Workload
from lockstep.cli.settings.flags import flag_name
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.serve.pinning import pin_files
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.devices.discovery import count_gpus, with_device
from lockstep.engine.distributed.shard import WHOLE
from lockstep.engine.errors import LockstepError, first_problem
from lockstep.engine.loading.precision import Precision

_COMPACT_BITS = 12


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    checkpoint: Checkpoint

    @classmethod
    def open(cls, name: str, settings: dict[str, Any], workloads: list[Workload]) -> "Model":
        try:
            config = ModelConfig(model=name, **settings)
        except ValidationError as error:
            path, problem = first_problem(error)
            raise LockstepError(f"{flag_name(path)}: {problem}" if path else problem) from error
        config = pin_files(with_device(config, config.most_ranks, count_gpus()))
        checkpoint = Checkpoint.of(config)
        context = config.max_model_len or checkpoint.spec.context_length
        for workload in workloads:
            if workload.context_tokens > context:
                raise LockstepError(
                    f"{workload.name} needs a context of {workload.context_tokens:,} tokens, "
                    f"and {name} has {context:,}"
                )
        return cls(config, checkpoint)

    @property
    def cached_values_per_token(self) -> float:
        return self.checkpoint.spec.cached_bytes_per_token(float_bytes=1)

    @property
    def weight_bits(self) -> float:
        """A weight's bits: as stored, unless a flag narrows it or the kernels compact it."""
        config, checkpoint, stored = self.config, self.checkpoint, 16.0
        if self._precision.tables:  # it is quantised at load
            spec = checkpoint.spec
            return 8 * self._precision.weight_bytes(spec, WHOLE) / spec.parameters()
        if self._is_compacted:
            return _COMPACT_BITS
        if config.load_format != "dummy":
            file_bytes = sum(path.stat().st_size for path in checkpoint.format.weight_files())
            stored = 8 * file_bytes / checkpoint.spec.parameters()
        return min(stored, 16) if config.dtype in ("bfloat16", "float16") else stored

    @property
    def factors(self) -> str:
        """What the matmuls multiply."""
        if not (scheme := self._precision.layers):
            return "bfloat16" if self.config.dtype == "bfloat16" else "float32"
        return "int8" if scheme.is_rotated else "float32" if scheme.encoding == "fp8" else "int16"

    @property
    def _precision(self) -> Precision:
        config = self.config
        return Precision.of(
            config.quantization, self.checkpoint.quantisation, config.has_cpp_kernels
        )

    @property
    def _is_compacted(self) -> bool:
        from lockstep.engine.checkpoint.tensors import TensorFiles

        config, checkpoint = self.config, self.checkpoint
        if checkpoint.quantisation or config.dtype == "float16" or config.kernels == "reference":
            return False
        if config.dtype == "bfloat16" or config.load_format == "dummy":
            return True
        files = TensorFiles(checkpoint.folder, checkpoint.format.tensors())
        embedding = f"{checkpoint.spec.embedding.name}.weight"
        return str(files.stored_type(embedding)) == "torch.bfloat16"

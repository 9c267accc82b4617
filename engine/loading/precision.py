"""Which of a model's matrices are quantised, and how."""

from dataclasses import dataclass, replace

from lockstep.engine.checkpoint.quantisation import Quantisation
from lockstep.engine.config import EngineConfig
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.errors import StartupError
from lockstep.engine.families.blocks.block import MatrixShape
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stages import shards_of
from lockstep.kernels.layout import W4A8, W8A8, Scheme

AT_LOAD = {"int8": Scheme("int8", 64), "int4": Scheme("int4", 32), "fp8": Scheme("fp8", 64)}
_ROTATED_AT_LOAD = {"int8": W8A8, "int4": W4A8}


@dataclass(frozen=True)
class Precision:
    """A model's quantisation. Norms, biases, routers and Yuan's filter are never rounded."""

    name: str = "16-bit"
    layers: Scheme | None = None
    tables: Scheme | None = None  # the embedding and the output head
    qkv: Scheme | None = None  # attention's queries, keys and values, where they have more bits
    published: Quantisation | None = None  # if the checkpoint is quantised already

    @classmethod
    def of(cls, asked: str, published: Quantisation | None, rotates: bool = False) -> "Precision":
        """`rotates` is for kernels that take W8A8 and W4A8."""
        if published:
            if asked not in ("auto", *published.name.split("+")):
                raise StartupError(
                    f"the checkpoint is already quantised, as {published.name}, "
                    f"so its quantization cannot be {asked}"
                )
            return cls(published.name, published.kinds[0].scheme, published=published)
        if asked == "auto":
            return cls()
        if asked not in AT_LOAD:
            raise StartupError(
                f"the checkpoint is not quantised as {asked}, "
                f"and only {', '.join(AT_LOAD)} can be made at load"
            )
        schemes = _ROTATED_AT_LOAD if rotates and asked in _ROTATED_AT_LOAD else AT_LOAD
        qkv = W8A8 if schemes[asked] == W4A8 else None
        return cls(asked, schemes[asked], tables=schemes["int8"], qkv=qkv)

    @property
    def of_qkv(self) -> "Precision":
        return replace(self, layers=self.qkv or self.layers)

    def shards(self, spec: ModelSpec, config: EngineConfig) -> list[Shard]:
        """By rank. Quantised matrices are cut by outputs, as groups run along the inputs.

        So is a model with a drafter: a head has the model's shard, and may allow no other.
        """
        sizes = config.tensor_parallel_size, config.pipeline_parallel_size
        exact = config.exact or config.has_drafter or self.layers is not None
        return shards_of(spec, *sizes, config.enable_expert_parallel, exact)

    def weight_bytes(self, spec: ModelSpec, shard: Shard) -> int:
        """The size of a shard's weights. Whatever is not quantised is taken to have 16 bits."""

        def saved(matrix: MatrixShape, at_load: Scheme | None) -> int:
            scheme = self.published.scheme_of(matrix.name) if self.published else at_load
            row_bytes = scheme.row_bytes(matrix.inputs) if scheme else 2 * matrix.inputs
            return 2 * matrix.size - matrix.copies * matrix.outputs * row_bytes

        return (
            2 * spec.parameters(shard)
            - sum(
                saved(it, (self.of_qkv if it.is_qkv else self).layers)
                for it in spec.matrices(shard)
            )
            - sum(saved(each, self.tables) for each in spec.token_tables(shard))
        )


AS_STORED = Precision()

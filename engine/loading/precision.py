"""Which of a model's matrices are quantised, and how."""

from dataclasses import dataclass

from lockstep.engine.checkpoint.quantisation import Quantisation
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.errors import StartupError
from lockstep.engine.families.blocks import MatrixShape
from lockstep.engine.families.spec import ModelSpec
from lockstep.kernels.layout import Scheme

_AT_LOAD = {"int8": Scheme("int8", 64), "int4": Scheme("int4", 32), "fp8": Scheme("fp8", 64)}


@dataclass(frozen=True)
class Precision:
    """A model's quantisation. Norms, biases, routers and Yuan's filter are never rounded."""

    name: str = "16-bit"
    layers: Scheme | None = None
    tables: Scheme | None = None  # the embedding and the output head
    published: Quantisation | None = None  # if the checkpoint is quantised already

    @classmethod
    def of(cls, asked: str, published: Quantisation | None) -> "Precision":
        if published:
            if asked not in ("auto", published.name):
                raise StartupError(
                    f"the checkpoint is already quantised, as {published.name}, "
                    f"so its quantization cannot be {asked}"
                )
            return cls(published.name, published.scheme, published=published)
        if asked == "auto":
            return cls()
        if asked not in _AT_LOAD:
            raise StartupError(
                f"the checkpoint is not quantised as {asked}, "
                f"and only {', '.join(_AT_LOAD)} can be made at load"
            )
        return cls(asked, _AT_LOAD[asked], tables=_AT_LOAD["int8"])

    def shard(self, spec: ModelSpec, rank: int, size: int, exact: bool = True) -> Shard:
        """A rank's shard. Groups run along the inputs, so quantised matrices are cut by outputs."""
        return spec.shard(rank, size, exact=exact or self.layers is not None)

    def weight_bytes(self, spec: ModelSpec, shard: Shard) -> int:
        """The size of a shard's weights. Whatever is not quantised is taken to have 16 bits."""

        def saved(scheme: Scheme | None, matrices: list[MatrixShape]) -> int:
            return sum(
                2 * each.size - each.copies * each.outputs * scheme.row_bytes(each.inputs)
                for each in matrices
                if scheme
            )

        return (
            2 * spec.parameters(shard)
            - saved(self.layers, spec.matrices(shard))
            - saved(self.tables, spec.token_tables(shard))
        )


AS_STORED = Precision()

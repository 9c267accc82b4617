"""Which of a model's matrices are quantised, and how."""

from dataclasses import dataclass

from lockstep.engine.checkpoint.quantisation import Quantisation
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.errors import StartupError
from lockstep.engine.families.spec import ModelSpec
from lockstep.kernels.layout import Scheme

_AT_LOAD = {"int8": Scheme("int8", 64), "int4": Scheme("int4", 32), "fp8": Scheme("fp8", 64)}


@dataclass(frozen=True)
class Precision:
    """Norms, biases, routers and Yuan's filter are small or delicate, and are never rounded."""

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
        """Groups run along the inputs, so quantised matrices are only ever cut by their outputs."""
        return Shard.of(spec, rank, size, exact=exact or self.layers is not None)

    def weight_bytes(self, spec: ModelSpec, shard: Shard) -> int:
        """Whatever is not quantised is taken to have 16 bits."""

        def saved(scheme: Scheme | None, matrices: list[tuple[int, int]]) -> int:
            if scheme is None:
                return 0
            return sum(rows * (2 * inputs - scheme.row_bytes(inputs)) for rows, inputs in matrices)

        return (
            2 * shard.parameters(spec)
            - saved(self.layers, shard.layer_matrices(spec))
            - saved(self.tables, shard.token_tables(spec))
        )


AS_STORED = Precision()

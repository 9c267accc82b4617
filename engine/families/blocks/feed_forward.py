"""The blocks that take each token alone: the MLP, experts, and Gemma's per-layer inputs."""

from dataclasses import dataclass
from typing import NamedTuple

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.families.blocks.block import BlockSpec, MatrixShape, NormSpec
from lockstep.engine.families.stored import Stored
from lockstep.kernels.layout import Activation


@dataclass(frozen=True, kw_only=True)
class MLPSpec(BlockSpec):
    """`down(activation(gate(x)) * up(x))`, or with no gate, `down(activation(up(x)))`."""

    gate: Stored | None
    up: Stored
    down: Stored
    size: int
    activation: Activation = "silu"
    has_bias: bool = False
    output_gate: Stored | None = None  # one output, whose sigmoid multiplies the result

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        width, ups = shard.columns(self.size).width, filter(None, [self.gate, self.up])
        return [
            *(MatrixShape(each.name, width, hidden_size) for each in ups),
            MatrixShape(self.down.name, shard.columns(hidden_size).width, self.size),
        ]

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        biases = sum(each.outputs for each in self.matrices(hidden_size, shard)) * self.has_bias
        gate = hidden_size * bool(self.output_gate)
        return super().other_parameters(hidden_size, shard) + biases + gate


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """What chooses a token's experts. See `Router` for the arithmetic."""

    stored: Stored
    has_bias: bool = False
    norm: NormSpec | None = None  # if it reads the stream through a norm of its own
    choice_bias: Stored | None = None  # with one, it weighs by sigmoids and not by a softmax
    renormalises: bool = True
    scale: float = 1.0
    expert_scales: Stored | None = None
    groups: int = 1
    chosen_groups: int = 1


class ExpertLatent(NamedTuple):
    """A narrower space in which experts work, and the matrices into it and out of it."""

    size: int
    down: Stored
    up: Stored


@dataclass(frozen=True, kw_only=True)
class MoESpec(BlockSpec):
    """A mixture of experts. A shared expert is a parallel `MLPSpec`."""

    router: RouterSpec
    expert: MLPSpec  # its names hold `{expert}`
    experts: int
    experts_per_token: int
    latent: ExpertLatent | None = None

    def __post_init__(self) -> None:
        groups, chosen = self.router.groups, self.router.chosen_groups
        if groups > 1 and (self.experts % groups or self.experts < 2 * groups or chosen > groups):
            raise ValueError(
                "n_group must divide the experts into topk_group or more, of 2 or more"
            )
        if not 0 < self.experts_per_token <= self.experts // groups * min(chosen, groups):
            raise ValueError("num_experts_per_tok exceeds the number of experts, or is 0")

    @property
    def can_split_inputs(self) -> bool:
        return False

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        held, part = shard.experts(self.experts)
        shapes = self.expert.matrices(self.latent.size if self.latent else hidden_size, part)
        shapes = [each._replace(copies=len(held), used=self.experts_per_token) for each in shapes]
        if latent := self.latent:
            shapes += [
                MatrixShape(latent.down.name, latent.size, hidden_size),
                MatrixShape(latent.up.name, shard.columns(hidden_size).width, latent.size),
            ]
        return shapes

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        router = self.router
        vectors = router.has_bias + bool(router.choice_bias) + bool(router.expert_scales)
        held, part = shard.experts(self.experts)
        own = self.experts * (hidden_size + vectors)
        own += len(held) * self.expert.other_parameters(hidden_size, part)
        own += router.norm.parameters(hidden_size) if router.norm else 0
        return super().other_parameters(hidden_size, shard) + own


@dataclass(frozen=True, kw_only=True)
class PerLayerInputSpec(BlockSpec):
    """Gemma 4's third branch: `down(gelu(gate(x)) * p)`, where `p` is this layer's own embedding.

    That is its columns of `table`, plus a normalised projection of the token's usual embedding.
    """

    gate: Stored
    down: Stored
    table: Stored  # [table_tokens, layers * size]
    projection: Stored  # [layers * size, hidden_size]
    projection_norm: NormSpec  # which all layers share
    table_tokens: int
    size: int
    layer: int
    layers: int

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        return [
            MatrixShape(self.gate.name, self.size, hidden_size),
            MatrixShape(self.projection.name, self.size, hidden_size),
            MatrixShape(self.down.name, shard.columns(hidden_size).width, self.size),
        ]

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        rows = shard.columns(self.table_tokens).width + (self.layer == 0)
        return super().other_parameters(hidden_size, shard) + rows * self.size

"""Linear attention: Mamba-2 and the gated delta rule, which keep a state in place of keys."""

from dataclasses import dataclass

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.families.blocks.block import BlockSpec, MatrixShape
from lockstep.engine.families.stored import Stored
from lockstep.engine.kv_cache.spec import CacheSpec, RecurrentStateSpec
from lockstep.kernels.layout import CONV_TAPS, RecurrentHeads


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSpec(BlockSpec):
    """A convolution, a `Recurrence` and a gated norm. Mamba's C, B and x are q, k and v here."""

    module: str  # the prefix of `conv1d`, `A_log`, `dt_bias`, `D`, `norm` and `out_proj`
    qkv: tuple[Stored, ...]
    gate: Stored
    step: Stored
    write_rate: Stored | None  # None for Mamba-2
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int
    inner_epsilon: float
    has_conv_bias: bool = False
    has_bias: bool = False

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear attention's key heads or groups must divide its value heads")
        if self.conv_taps > CONV_TAPS:
            raise ValueError(f"a convolution of over {CONV_TAPS} tokens is not supported")

    @property
    def is_mamba(self) -> bool:
        return self.write_rate is None

    @property
    def can_split_inputs(self) -> bool:
        """Mamba's norm spans heads, so its result is gathered already."""
        return super().can_split_inputs and not self.is_mamba

    def heads(self, shard: Shard) -> RecurrentHeads:
        mine, group_size = shard.heads(self.value_heads, 1), self.value_heads // self.key_heads
        return RecurrentHeads(
            keys=len(shard.key_heads(self.value_heads, self.key_heads)),
            values=mine.width,
            key_size=self.key_size,
            value_size=self.value_size,
            group_size=group_size,
            group_offset=mine.mine.start % group_size,
        )

    def matrices(self, hidden_size: int, shard: Shard) -> list[MatrixShape]:
        heads, width = self.heads(shard), shard.columns(hidden_size).width
        return [
            MatrixShape(self.qkv[0].name, heads.qkv_width, hidden_size),
            MatrixShape(self.gate.name, heads.values * self.value_size, hidden_size),
            MatrixShape(f"{self.module}.out_proj", width, self.value_heads * self.value_size),
        ]

    def other_parameters(self, hidden_size: int, shard: Shard) -> int:
        heads = self.heads(shard)
        gates = heads.values * (1 if self.is_mamba else 2)
        conv = heads.qkv_width * (self.conv_taps + self.has_conv_bias)
        constants = heads.values * (3 if self.is_mamba else 2)
        gains = self.value_size * (self.value_heads if self.is_mamba else 1)
        biases = gates + sum(each.outputs for each in self.matrices(hidden_size, shard))
        own = gates * hidden_size + conv + constants + gains + biases * self.has_bias
        return super().other_parameters(hidden_size, shard) + own

    def caches(self, shard: Shard) -> list[CacheSpec]:
        heads = self.heads(shard)
        widths = (CONV_TAPS - 1) * heads.qkv_width, heads.state_width
        return [RecurrentStateSpec(width) for width in widths]

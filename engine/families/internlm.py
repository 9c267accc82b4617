"""InternLM and InternLM2."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.llama import LAYER, Llama
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Stored, grouped
from lockstep.engine.text.conventions import Conventions


class _Rotary(BaseModel):
    base: PositiveFloat = 10_000.0
    type: Literal["origin", "dynamic"] = "origin"  # the same within the trained length


class InternLM(Llama):
    bias: bool = True
    rotary: _Rotary | None = None

    def attention(self, layer: int) -> AttentionSpec:
        rope = Rope(rope_theta=self.rotary.base) if self.rotary else self.rope
        return replace(
            super().attention(layer), rope=rope, has_qkv_bias=self.bias, has_output_bias=self.bias
        )

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="internlm")


class InternLM2(Llama):
    bias: bool = False

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(), embedding=Stored("model.tok_embeddings"), output_head=Stored("output")
        )

    def attention(self, layer: int) -> AttentionSpec:
        llama = super().attention(layer)
        groups, size = llama.key_value_heads, llama.head_size
        query, key, value = grouped(
            f"{LAYER}.attention.wqkv", groups, llama.query_heads // groups * size, size, size
        )
        return replace(
            llama,
            norm=self.norm(f"{LAYER}.attention_norm"),
            query=query,
            key=key,
            value=value,
            output=Stored(f"{LAYER}.attention.wo"),
            has_qkv_bias=self.bias,
            has_output_bias=self.bias,
        )

    def mlp(self) -> MLPSpec:
        gate, down, up = (Stored(f"{LAYER}.feed_forward.w{n}") for n in (1, 2, 3))
        norm = self.norm(f"{LAYER}.ffn_norm")
        return replace(super().mlp(), norm=norm, gate=gate, up=up, down=down)

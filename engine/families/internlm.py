"""InternLM and InternLM2."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveFloat

from lockstep.engine.families.llama import LAYER, Llama
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Layout, Stored, grouped
from lockstep.engine.text.conventions import Conventions


class _Rotary(BaseModel):
    base: PositiveFloat = 10_000.0
    type: Literal["origin", "dynamic"] = "origin"  # the same within the trained length


class InternLM(Llama):
    bias: bool = True
    rotary: _Rotary | None = None

    def spec(self) -> ModelSpec:
        rope = Rope(rope_theta=self.rotary.base) if self.rotary else self.rope
        return replace(super().spec(), rope=rope, has_qkv_bias=self.bias, has_output_bias=self.bias)

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="internlm")


class InternLM2(Llama):
    bias: bool = False

    def spec(self) -> ModelSpec:
        spec = super().spec()
        groups, size = spec.key_value_heads, spec.head_size
        query, key, value = grouped(
            f"{LAYER}.attention.wqkv", groups, spec.query_heads // groups * size, size, size
        )
        layout = Layout(
            embedding=Stored("model.tok_embeddings"),
            attention_norm=Stored(f"{LAYER}.attention_norm"),
            query=query,
            key=key,
            value=value,
            attention_output=Stored(f"{LAYER}.attention.wo"),
            mlp_norm=Stored(f"{LAYER}.ffn_norm"),
            gate=Stored(f"{LAYER}.feed_forward.w1"),
            up=Stored(f"{LAYER}.feed_forward.w3"),
            down=Stored(f"{LAYER}.feed_forward.w2"),
            final_norm=Stored("model.norm"),
            output_head=Stored("output"),
        )
        return replace(spec, layout=layout, has_qkv_bias=self.bias, has_output_bias=self.bias)

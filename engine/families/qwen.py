"""Qwen 1, which has names of its own, and Qwen 1.5 to 3, which use Llama's."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec, NormSpec
from lockstep.engine.families.blocks.feed_forward import (
    MLPSpec,
    RouterSpec,
)
from lockstep.engine.families.family import Family, LayerCount
from lockstep.engine.families.llama import LAYER, WindowKeys, mixture
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored, stacked
from lockstep.engine.text.conventions import Conventions

_CONVENTIONS = Conventions(chat_format="qwen", prefix=(), ends=("<|endoftext|>", "<|im_start|>"))


class Qwen(Family):
    """Qwen 1. Its log-n and dynamic NTK switches act only past `seq_length`, the limit here."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt  # the gate's and up's together
    num_hidden_layers: LayerCount
    num_attention_heads: PositiveInt
    kv_channels: PositiveInt = 128
    seq_length: PositiveInt = 8192
    layer_norm_epsilon: PositiveFloat = 1e-6
    rotary_emb_base: PositiveFloat = 10_000.0
    tie_word_embeddings: bool = False
    rotary_pct: Literal[1] = 1
    no_bias: Literal[True] = True
    scale_attn_weights: Literal[True] = True

    def spec(self) -> ModelSpec:
        layer, width = "transformer.h.{layer}", self.num_attention_heads * self.kv_channels
        query, key, value = stacked(f"{layer}.attn.c_attn", width, width, width)
        attention = AttentionSpec(
            norm=NormSpec(Stored(f"{layer}.ln_1"), self.layer_norm_epsilon),
            query=query,
            key=key,
            value=value,
            output=Stored(f"{layer}.attn.c_proj"),
            query_heads=self.num_attention_heads,
            key_value_heads=self.num_attention_heads,
            head_size=self.kv_channels,
            rope=Rope(rope_theta=self.rotary_emb_base),
            has_qkv_bias=True,
        )
        mlp = MLPSpec(
            norm=NormSpec(Stored(f"{layer}.ln_2"), self.layer_norm_epsilon),
            gate=Stored(f"{layer}.mlp.w2"),
            up=Stored(f"{layer}.mlp.w1"),
            down=Stored(f"{layer}.mlp.c_proj"),
            size=self.intermediate_size // 2,
        )
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.seq_length,
            embedding=Stored("transformer.wte"),
            layers=(LayerSpec((attention, mlp)),) * self.num_hidden_layers,
            final_norm=NormSpec(Stored("transformer.ln_f"), self.layer_norm_epsilon),
            output_head=Stored("lm_head"),
            ties_embedding=self.tie_word_embeddings,
        )

    def conventions(self, folder: Path) -> Conventions:
        return _CONVENTIONS


class _QwenWindowKeys(WindowKeys):
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28  # the layers before those that slide

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and super().slides(layer)


class Qwen2(_QwenWindowKeys):
    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), has_qkv_bias=True, has_output_bias=False)

    def conventions(self, folder: Path) -> Conventions:
        return _CONVENTIONS


class Qwen3(_QwenWindowKeys):
    head_dim: PositiveInt | None = 128

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), head_norms=self.qk_norms())

    def conventions(self, folder: Path) -> Conventions:
        return replace(_CONVENTIONS, chat_format="chatml")


class Qwen3VL(Qwen3):
    rope_theta: PositiveFloat = 5e5


class Qwen3Moe(Qwen3):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = 4
    num_experts: NonNegativeInt = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def slides_by_default(self, layer: int) -> bool:
        return True

    def feed_forward(self, layer: int) -> tuple[BlockSpec, ...]:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        return (self.mlp(),) if is_dense or not self.num_experts else self.experts()

    def experts(self) -> tuple[BlockSpec, ...]:
        router = RouterSpec(stored=Stored(f"{LAYER}.mlp.gate"), renormalises=self.norm_topk_prob)
        counts = self.num_experts, self.num_experts_per_tok
        return (mixture(self, router, *counts, self.moe_intermediate_size),)

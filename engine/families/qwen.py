"""Qwen 1, which has names of its own, and Qwen 1.5 to 3, which use Llama's."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from lockstep.engine.families.family import Family
from lockstep.engine.families.llama import LAYER, LAYOUT, LayerType, Llama, windowed
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Layout, Stored, stacked
from lockstep.engine.text.conventions import Conventions

_CONVENTIONS = Conventions(chat_format="qwen", prefix=(), ends=("<|endoftext|>", "<|im_start|>"))


class Qwen(Family):
    """Its log-n and dynamic NTK switches act only past `seq_length`, where serving stops."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt  # the gate's and up's together
    num_hidden_layers: PositiveInt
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
        layout = Layout(
            embedding=Stored("transformer.wte"),
            attention_norm=Stored(f"{layer}.ln_1"),
            query=query,
            key=key,
            value=value,
            attention_output=Stored(f"{layer}.attn.c_proj"),
            mlp_norm=Stored(f"{layer}.ln_2"),
            gate=Stored(f"{layer}.mlp.w2"),
            up=Stored(f"{layer}.mlp.w1"),
            down=Stored(f"{layer}.mlp.c_proj"),
            final_norm=Stored("transformer.ln_f"),
            output_head=Stored("lm_head"),
        )
        return ModelSpec(
            layout=layout,
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size // 2,
            layers=self.num_hidden_layers,
            query_heads=self.num_attention_heads,
            key_value_heads=self.num_attention_heads,
            head_size=self.kv_channels,
            context_length=self.seq_length,
            norm_epsilon=self.layer_norm_epsilon,
            ties_embedding=self.tie_word_embeddings,
            rope=Rope(rope_theta=self.rotary_emb_base),
            has_qkv_bias=True,
        )

    def conventions(self, folder: Path) -> Conventions:
        return _CONVENTIONS


class _WindowKeys(Llama):
    use_sliding_window: bool = False
    sliding_window: NonNegativeInt | None = 4096
    max_window_layers: NonNegativeInt = 28  # the layers before those that slide
    layer_types: list[LayerType] | None = None

    def spec(self) -> ModelSpec:
        if not (self.use_sliding_window and self.sliding_window):
            return super().spec()
        layer_types = self.layer_types or [
            "full_attention" if layer < self.max_window_layers else "sliding_attention"
            for layer in range(self.num_hidden_layers)
        ]
        return windowed(super().spec(), self.sliding_window, layer_types)


class Qwen2(_WindowKeys):
    def spec(self) -> ModelSpec:
        return replace(super().spec(), has_qkv_bias=True, has_output_bias=False)

    def conventions(self, folder: Path) -> Conventions:
        return _CONVENTIONS


class Qwen3(_WindowKeys):
    head_dim: PositiveInt | None = 128

    def spec(self) -> ModelSpec:
        norms = (Stored(f"{LAYER}.self_attn.q_norm"), Stored(f"{LAYER}.self_attn.k_norm"))
        return replace(super().spec(), layout=replace(LAYOUT, head_norms=norms))

    def conventions(self, folder: Path) -> Conventions:
        return replace(_CONVENTIONS, chat_format="chatml")

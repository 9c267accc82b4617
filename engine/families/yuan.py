"""Yuan2.0, from Hugging Face's files or from Megatron's."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from lockstep.engine.families.blocks.attention import (
    AttentionSpec,
    FilteredAttentionSpec,
)
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.family import Family, LayerCount
from lockstep.engine.families.llama import LAYER, Llama
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored, grouped, stacked
from lockstep.engine.text.conventions import Conventions

_MEGATRON_EPSILON = 1e-6  # a run's `layernorm_epsilon` is not the one that was used
_CONVENTIONS = Conventions(
    chat_format="yuan",
    prefix=(),  # whatever the tokenizer's own config says
    appended=("<mask>", "<predict>", "<FIM_SUFFIX>", "<FIM_PREFIX>", "<FIM_MIDDLE>"),
    controls=("<eod>", "<sep>", "<pad>"),
    ends=("<eod>",),
    shown_as={"<n>": "\n"},
)


class Yuan(Llama):
    tie_word_embeddings: bool = True
    use_shareqk: Literal[False] = False

    def attention(self, layer: int) -> AttentionSpec:
        llama = super().attention(layer)
        heads, size = llama.query_heads, llama.head_size
        # `q_proj` holds the query and the key of each of the first heads, and `k_proj` the rest.
        query, key = (
            replace(part, height=heads * size, continued_in=llama.key.name)
            for part in grouped(llama.query.name, heads, size, size)
        )
        return FilteredAttentionSpec(
            **vars(replace(llama, query=query, key=key)),
            filter=f"{LAYER}.self_attn.lf_gate",
            filter_width=self.hidden_size,
        )

    def mlp(self) -> MLPSpec:
        """Llama's MLP, but the activation is on the matrix that is called `up_proj`."""
        llama = super().mlp()
        return replace(llama, gate=llama.up, up=Stored(f"{LAYER}.mlp.gate_proj"))

    def conventions(self, folder: Path) -> Conventions:
        return _CONVENTIONS


class MegatronYuan(Family):
    """The `args` of a training run."""

    padded_vocab_size: PositiveInt
    hidden_size: PositiveInt
    ffn_hidden_size: PositiveInt
    num_layers: LayerCount
    num_attention_heads: PositiveInt
    kv_channels: PositiveInt
    max_position_embeddings: PositiveInt
    rotary_base: PositiveFloat = 10_000.0
    use_lf_gate: Literal[True]
    swiglu: Literal[True]
    lf_conv2d_group: Literal[1] = 1
    rotary_percent: Literal[1] = 1
    use_shareqk: Literal[False] = False
    untie_embeddings_and_output_weights: Literal[False] = False

    def spec(self) -> ModelSpec:
        layer, heads, size = "layers.{layer}", self.num_attention_heads, self.kv_channels
        query, key = grouped(f"{layer}.self_attention.get_query_key", heads, size, size)
        gate, up = stacked(f"{layer}.mlp.dense_h_to_4h", self.ffn_hidden_size, self.ffn_hidden_size)
        attention = FilteredAttentionSpec(
            norm=NormSpec(Stored(f"{layer}.input_layernorm"), _MEGATRON_EPSILON),
            query=query,
            key=key,
            value=Stored(f"{layer}.self_attention.get_value"),
            output=Stored(f"{layer}.self_attention.dense"),
            query_heads=heads,
            key_value_heads=heads,
            head_size=size,
            rope=Rope(rope_theta=self.rotary_base),
            filter=f"{layer}.self_attention.lf_gate",
            filter_width=self.hidden_size,
        )
        mlp = MLPSpec(
            norm=NormSpec(Stored(f"{layer}.post_attention_layernorm"), _MEGATRON_EPSILON),
            gate=gate,
            up=up,
            down=Stored(f"{layer}.mlp.dense_4h_to_h"),
            size=self.ffn_hidden_size,
        )
        return ModelSpec(
            vocabulary_size=self.padded_vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.max_position_embeddings,
            embedding=Stored("word_embeddings"),
            layers=(LayerSpec((attention, mlp)),) * self.num_layers,
            final_norm=NormSpec(Stored("final_layernorm"), _MEGATRON_EPSILON),
            output_head=Stored("output_layer"),
            ties_embedding=True,
        )

    def conventions(self, folder: Path) -> Conventions:
        return _CONVENTIONS

"""Falcon, in its 7B and 40B layouts."""

from pathlib import Path
from typing import Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.family import LayerCount
from lockstep.engine.families.keys import RopeKeys
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored, grouped
from lockstep.engine.text.conventions import Conventions

_LAYER = "transformer.h.{layer}"


class Falcon(RopeKeys):
    """Falcon's config. The second spellings are the first releases', of type `RefinedWeb...`."""

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: LayerCount = Field(
        validation_alias=AliasChoices("num_hidden_layers", "n_layer")
    )
    num_attention_heads: PositiveInt = Field(
        validation_alias=AliasChoices("num_attention_heads", "n_head")
    )
    num_kv_heads: PositiveInt | None = Field(
        None, validation_alias=AliasChoices("num_kv_heads", "n_head_kv")
    )
    ffn_hidden_size: PositiveInt | None = None
    layer_norm_epsilon: PositiveFloat = 1e-5
    multi_query: bool = True
    new_decoder_architecture: bool = False
    num_ln_in_parallel_attn: Literal[1, 2] | None = None
    tie_word_embeddings: bool = True
    activation: Literal["gelu"] = "gelu"
    parallel_attn: Literal[True] = True
    alibi: Literal[False] = False
    bias: Literal[False] = False

    def spec(self) -> ModelSpec:
        is_40b_layout = self.new_decoder_architecture or self.model_type == "RefinedWeb"
        has_two_norms = is_40b_layout and self.num_ln_in_parallel_attn != 1
        heads, size = self.num_attention_heads, self.hidden_size // self.num_attention_heads
        groups = self.num_kv_heads or heads if is_40b_layout else 1 if self.multi_query else heads
        query, key, value = grouped(
            f"{_LAYER}.self_attention.query_key_value", groups, heads // groups * size, size, size
        )
        attention = AttentionSpec(
            norm=self._norm(f"{_LAYER}.{'ln_attn' if has_two_norms else 'input_layernorm'}"),
            query=query,
            key=key,
            value=value,
            output=Stored(f"{_LAYER}.self_attention.dense"),
            query_heads=heads,
            key_value_heads=groups,
            head_size=size,
            rope=self.rope,
        )
        mlp = MLPSpec(
            norm=self._norm(f"{_LAYER}.ln_mlp") if has_two_norms else None,
            is_parallel=True,
            gate=None,
            up=Stored(f"{_LAYER}.mlp.dense_h_to_4h"),
            down=Stored(f"{_LAYER}.mlp.dense_4h_to_h"),
            size=self.ffn_hidden_size or 4 * self.hidden_size,
            activation="gelu",
        )
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.context_length,
            embedding=Stored("transformer.word_embeddings"),
            layers=(LayerSpec((attention, mlp)),) * self.num_hidden_layers,
            final_norm=self._norm("transformer.ln_f"),
            output_head=Stored("lm_head"),
            ties_embedding=self.tie_word_embeddings,
        )

    def _norm(self, name: str) -> NormSpec:
        return NormSpec(Stored(name), self.layer_norm_epsilon, has_bias=True)

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="falcon", prefix=())

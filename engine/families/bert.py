"""BERT and RoBERTa: bidirectional encoders, which normalise the stream after each block."""

from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.encoder_blocks import encoder_attention, encoder_mlp, layer_norm
from lockstep.engine.families.family import Family, LayerCount
from lockstep.engine.families.heads import LinearSpec, PoolingMode
from lockstep.engine.families.keys import Gelu
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored, TensorLayout

_LAYER = "encoder.layer.{layer}"
_LAYOUT = TensorLayout(
    renames=(
        (r"^(bert|roberta)\.", ""),
        (r"\.gamma$", ".weight"),
        (r"\.beta$", ".bias"),
        (r"^(cls|lm_head)\.|\.(position|token_type)_ids$", None),
    )
)


class Bert(Family):
    vocab_size: PositiveInt = 30_522
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: PositiveInt = 12
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    hidden_act: Gelu = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    def spec(self) -> ModelSpec:
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.max_position_embeddings,
            embedding=Stored("embeddings.word_embeddings"),
            position_embedding=Stored("embeddings.position_embeddings"),
            positions=self.max_position_embeddings,
            type_embedding=Stored("embeddings.token_type_embeddings"),
            token_types=self.type_vocab_size,
            layers=tuple(map(self._layer, range(self.num_hidden_layers))),
            final_norm=self._norm_before(self.num_hidden_layers),
            is_post_norm=True,
            output_head=None,
            layout=_LAYOUT,
            unused=("pooler.dense.weight", "pooler.dense.bias"),
        )

    def classifier(self) -> tuple[PoolingMode, tuple[LinearSpec, ...]]:
        return self._two_layers("pooler.dense", "classifier")

    def _two_layers(self, first: str, last: str) -> tuple[PoolingMode, tuple[LinearSpec, ...]]:
        size = self.hidden_size
        return "cls", (
            LinearSpec(Stored(first), size, size, "tanh"),
            LinearSpec(Stored(last), size, 1),
        )

    def _layer(self, layer: int) -> LayerSpec:
        qkv = [Stored(f"{_LAYER}.attention.self.{name}") for name in ("query", "key", "value")]
        output, shape = f"{_LAYER}.attention.output", (self.num_attention_heads, self.hidden_size)
        attention = encoder_attention(self._norm_before(layer), qkv, f"{output}.dense", *shape)
        up, down = f"{_LAYER}.intermediate.dense", f"{_LAYER}.output.dense"
        mlp = encoder_mlp(self._norm(output), up, down, self.intermediate_size, self.hidden_act)
        return LayerSpec((replace(attention, overwrites_first_cache=layer > 0), mlp))

    def _norm_before(self, layer: int) -> NormSpec:
        """The checkpoint counts it as the end of what comes before."""
        return self._norm(f"encoder.layer.{layer - 1}.output" if layer else "embeddings")

    def _norm(self, module: str) -> NormSpec:
        return layer_norm(f"{module}.LayerNorm", self.layer_norm_eps)


class Roberta(Bert):
    """RoBERTa and XLM-RoBERTa, whose positions begin after the id of the padding token."""

    pad_token_id: NonNegativeInt = 1

    def spec(self) -> ModelSpec:
        bert, stored = super().spec(), self.max_position_embeddings
        rows = np.arange(self.pad_token_id + 1, stored)
        table = Stored("embeddings.position_embeddings", rows, stored)
        count = len(rows)
        return replace(bert, position_embedding=table, positions=count, context_length=count)

    def classifier(self) -> tuple[PoolingMode, tuple[LinearSpec, ...]]:
        return self._two_layers("classifier.dense", "classifier.out_proj")

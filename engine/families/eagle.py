"""EAGLE-3 draft heads, as SpecForge and the EAGLE repository save them, or as speculators does."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator

from lockstep.engine.families.blocks.attention import AttentionSpec, EagleAttentionSpec
from lockstep.engine.families.llama import LAYER, Llama
from lockstep.engine.families.spec import EagleSpec, ModelSpec
from lockstep.engine.families.stored import Stored, TensorLayout


class Eagle3(Llama):
    num_hidden_layers: Literal[1] = 1
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None
    norm_before_residual: bool = False
    use_aux_hidden_state: Literal[True] = True
    norm_before_fc: Literal[False] = False
    fc_norm: Literal[False] = False
    norm_output: Literal[False] = False

    @staticmethod
    def describes(config: dict[str, Any]) -> bool:
        names = config.get("architectures"), config.get("speculators_model_type")
        return "draft_vocab_size" in config or "eagle3" in str(names).lower()

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, config: Any) -> Any:
        for key in ("eagle_config", "transformer_layer_config"):
            config = config | config[key] if isinstance(config.get(key), dict) else config
        return config

    def layout(self) -> TensorLayout:
        in_model = (r"^(model\.)?(?!lm_head)", "model.")
        return TensorLayout(((r"\bt2d$", None), (r"\bmidlayer\.", "layers.0."), in_model))

    def attention(self, layer: int) -> AttentionSpec:
        llama = super().attention(layer)
        norm = None if self.norm_before_residual else self.norm(f"{LAYER}.hidden_norm")
        embedding_norm = self.norm(f"{LAYER}.input_layernorm")
        return EagleAttentionSpec(**vars(replace(llama, norm=norm)), embedding_norm=embedding_norm)

    def head_for(self, model: ModelSpec) -> EagleSpec:
        """The head's spec. `ValueError` if it was made for another model."""
        layers, size = len(model.layers), self.target_hidden_size or self.hidden_size
        tapped = self.eagle_aux_hidden_state_layer_ids or [2, layers // 2, layers - 3]
        if (size, self.vocab_size) != (model.hidden_size, model.vocabulary_size):
            raise ValueError(
                f"it is for a model {size} wide with {self.vocab_size} tokens, and this one is "
                f"{model.hidden_size} wide with {model.vocabulary_size}"
            )
        if not all(0 <= layer < layers for layer in tapped):
            raise ValueError(f"it reads the layers {tapped}, and the model has {layers}")
        return EagleSpec(
            **vars(self.spec()),
            tapped_layers=tuple(tapped),
            model_size=size,
            merge=Stored("model.fc"),
            stream_norm=self.norm(f"{LAYER}.hidden_norm") if self.norm_before_residual else None,
            draft_vocabulary_size=self.draft_vocab_size or self.vocab_size,
        )

"""Baichuan and Baichuan2. No key names their differences, so they are told from other keys."""

from dataclasses import replace
from pathlib import Path

from pydantic import PositiveInt

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.llama import LAYER, Llama
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import stacked
from lockstep.engine.files import read_optional_json
from lockstep.engine.text.conventions import Conventions

_VERSION_2_VOCABULARY = 125_696
_ROLE_IDS = {"user_token": 195, "assistant_token": 196}


class Baichuan(Llama):
    model_max_length: PositiveInt = 4096

    @property
    def is_13b(self) -> bool:
        return "max_position_embeddings" not in self.model_fields_set or self.hidden_size == 5120

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(),
            context_length=self.model_max_length if self.is_13b else self.context_length,
            normalises_output_head=self.vocab_size >= _VERSION_2_VOCABULARY,
        )

    def attention(self, layer: int) -> AttentionSpec:
        query, key, value = stacked(f"{LAYER}.self_attn.W_pack", *[self.hidden_size] * 3)
        attention = replace(super().attention(layer), query=query, key=key, value=value)
        return replace(attention, rope=None, has_alibi=True) if self.is_13b else attention

    def conventions(self, folder: Path) -> Conventions:
        stated = read_optional_json(folder / "generation_config.json")
        roles = {name: stated.get(f"{name}_id", token) for name, token in _ROLE_IDS.items()}
        return Conventions(chat_format="baichuan", prefix=(), named_ids=roles)

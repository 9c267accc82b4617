"""Yuan2.0, from Hugging Face's files or from Megatron's."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from lockstep.engine.families.family import Family
from lockstep.engine.families.llama import LAYER, LAYOUT, Llama
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Layout, Stored, grouped, stacked
from lockstep.engine.text.conventions import Conventions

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

    def spec(self) -> ModelSpec:
        spec = super().spec()
        # `q_proj` holds the query and the key of each of the first heads, and `k_proj` the rest.
        query, key = (
            replace(part, height=spec.query_heads * spec.head_size, continued_in=LAYOUT.key.name)
            for part in grouped(LAYOUT.query.name, spec.query_heads, spec.head_size, spec.head_size)
        )
        layout = replace(
            LAYOUT,
            query=query,
            key=key,
            gate=LAYOUT.up,  # the activation is on the one called `up_proj`
            up=Stored(f"{LAYER}.mlp.gate_proj"),
            filter=f"{LAYER}.self_attn.lf_gate",
        )
        return replace(spec, layout=layout)

    def conventions(self, folder: Path) -> Conventions:
        return _CONVENTIONS


class MegatronYuan(Family):
    """The `args` of a training run. Its `layernorm_epsilon` is not the one that was used."""

    padded_vocab_size: PositiveInt
    hidden_size: PositiveInt
    ffn_hidden_size: PositiveInt
    num_layers: PositiveInt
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
        layout = Layout(
            embedding=Stored("word_embeddings"),
            attention_norm=Stored(f"{layer}.input_layernorm"),
            query=query,
            key=key,
            value=Stored(f"{layer}.self_attention.get_value"),
            attention_output=Stored(f"{layer}.self_attention.dense"),
            mlp_norm=Stored(f"{layer}.post_attention_layernorm"),
            gate=gate,
            up=up,
            down=Stored(f"{layer}.mlp.dense_4h_to_h"),
            final_norm=Stored("final_layernorm"),
            output_head=Stored("output_layer"),
            filter=f"{layer}.self_attention.lf_gate",
        )
        return ModelSpec(
            layout=layout,
            vocabulary_size=self.padded_vocab_size,
            hidden_size=self.hidden_size,
            mlp_size=self.ffn_hidden_size,
            layers=self.num_layers,
            query_heads=heads,
            key_value_heads=heads,
            head_size=size,
            context_length=self.max_position_embeddings,
            norm_epsilon=1e-6,
            ties_embedding=True,
            rope=Rope(rope_theta=self.rotary_base),
        )

    def conventions(self, folder: Path) -> Conventions:
        return _CONVENTIONS

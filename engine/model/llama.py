"""The Llama architecture, as Hugging Face checkpoints describe it."""

from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from lockstep.engine.model.rope import Rope
from lockstep.engine.model.spec import ModelSpec, WeightNames

NAMES = WeightNames(
    embedding="model.embed_tokens.weight",
    attention_norm="model.layers.{}.input_layernorm.weight",
    query="model.layers.{}.self_attn.q_proj.weight",
    key="model.layers.{}.self_attn.k_proj.weight",
    value="model.layers.{}.self_attn.v_proj.weight",
    attention_output="model.layers.{}.self_attn.o_proj.weight",
    mlp_norm="model.layers.{}.post_attention_layernorm.weight",
    gate="model.layers.{}.mlp.gate_proj.weight",
    up="model.layers.{}.mlp.up_proj.weight",
    down="model.layers.{}.mlp.down_proj.weight",
    final_norm="model.norm.weight",
    output_head="lm_head.weight",
)


class LlamaConfig(BaseModel):
    """The keys of config.json that change the mathematics. A literal is all that is supported."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    quantization_config: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        spec = self.spec()
        if spec.query_heads % spec.key_value_heads:
            raise ValueError("num_key_value_heads must divide num_attention_heads")
        if spec.head_size == 0 or spec.head_size % 2:
            raise ValueError(f"rope needs an even head size, not {spec.head_size}")
        if self.quantization_config:
            raise ValueError("quantization_config is set, and quantised weights are not supported")
        return self

    def spec(self) -> ModelSpec:
        rope = self.rope_scaling or self.rope_parameters or Rope()
        if "rope_theta" not in rope.model_fields_set:
            rope = rope.model_copy(update={"rope_theta": self.rope_theta})
        return ModelSpec(
            vocabulary_size=self.vocab_size,
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size,
            layers=self.num_hidden_layers,
            query_heads=self.num_attention_heads,
            key_value_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_dim or self.hidden_size // self.num_attention_heads,
            context_length=self.max_position_embeddings,
            norm_epsilon=self.rms_norm_eps,
            rope=rope,
            ties_embedding=self.tie_word_embeddings,
            names=NAMES,
        )

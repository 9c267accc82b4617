"""Gemma 1 to 4."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec, NormSpec
from lockstep.engine.families.blocks.feed_forward import (
    MLPSpec,
    MoESpec,
    PerLayerInputSpec,
    RouterSpec,
)
from lockstep.engine.families.family import LayerCount
from lockstep.engine.families.keys import LayerRopeKeys
from lockstep.engine.families.llama import LAYER, Llama, WindowKeys, gated_mlp
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored, TensorLayout
from lockstep.engine.text.conventions import Conventions


class Gemma(Llama):
    head_dim: PositiveInt | None = 256
    tie_word_embeddings: bool = True
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"] = "gelu"  # type: ignore[assignment]  # both mean tanh
    hidden_activation: Literal["gelu_pytorch_tanh"] | None = None
    use_bidirectional_attention: Literal[False] | None = None

    def spec(self) -> ModelSpec:
        scale = self.hidden_size**0.5
        return replace(super().spec(), embedding_scale=scale, rounds_embedding_scale=True)

    def norm(self, name: str) -> NormSpec:
        return replace(super().norm(name), gain_offset=1.0)

    def mlp(self) -> MLPSpec:
        return replace(super().mlp(), activation="gelu_tanh")

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(chat_format="gemma")


class Gemma2(Gemma, WindowKeys):
    """Gemma 2, with a norm on both sides of each block. Later configs leave out what is default."""

    vocab_size: PositiveInt = 256_000
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: LayerCount = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 8192
    query_pre_attn_scalar: PositiveFloat = 256
    attn_logit_softcapping: PositiveFloat | None = 50
    final_logit_softcapping: PositiveFloat | None = 30

    def spec(self) -> ModelSpec:
        return replace(super().spec(), logit_softcap=self.final_logit_softcapping)

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0

    def attention(self, layer: int) -> AttentionSpec:
        return replace(
            super().attention(layer),
            post_norm=self.norm(f"{LAYER}.post_attention_layernorm"),
            scale=self.query_pre_attn_scalar**-0.5,
            softcap=self.attn_logit_softcapping,
        )

    def mlp(self) -> MLPSpec:
        norm, post_norm = (
            self.norm(f"{LAYER}.{at}_feedforward_layernorm") for at in ("pre", "post")
        )
        return replace(super().mlp(), norm=norm, post_norm=post_norm)


class Gemma3(Gemma2, LayerRopeKeys):
    vocab_size: PositiveInt = 262_208
    max_position_embeddings: PositiveInt = 131_072
    rope_theta: PositiveFloat = 1e6
    rope_local_base_freq: PositiveFloat = 10_000.0
    sliding_window_pattern: PositiveInt = 6
    attn_logit_softcapping: None = None
    final_logit_softcapping: PositiveFloat | None = None

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def attention(self, layer: int) -> AttentionSpec:
        rope = self.sliding_rope(self.rope_local_base_freq) if self.slides(layer) else self.rope
        return replace(super().attention(layer), rope=rope, head_norms=self.qk_norms())


class _LayerKeys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4(Gemma3):
    vocab_size: PositiveInt = 262_144
    num_hidden_layers: LayerCount = 30
    sliding_window: PositiveInt | None = 512
    query_pre_attn_scalar: Literal[1] = 1
    rope_parameters: Rope | None = Rope(rope_type="proportional", partial_rotary_factor=0.25)
    use_bidirectional_attention: Literal["vision"] | None = None  # type: ignore[assignment]
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _LayerKeys] | None = None  # the newer spelling of those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    vocab_size_per_layer_input: PositiveInt = 262_144
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    def layout(self) -> TensorLayout:
        """Layers that share a cache may store keys' and values' weights all the same."""
        sharing = "|".join(map(str, range(self._own_caches, self.num_hidden_layers)))
        return super().layout().then((rf"layers\.({sharing})\.self_attn\.[kv]_", None))

    def norm(self, name: str) -> NormSpec:
        return NormSpec(Stored(name), self.rms_norm_eps)

    def slides(self, layer: int) -> bool:
        return layer + 1 < self.num_hidden_layers and super().slides(layer)

    def layer(self, layer: int) -> LayerSpec:
        blocks = super().layer(layer).blocks
        if size := self.hidden_size_per_layer_input:
            blocks += (self._per_layer_input(layer, size),)
        return LayerSpec(blocks, output_scale=Stored(LAYER, kind="layer_scalar"))

    def attention(self, layer: int) -> AttentionSpec:
        gemma3, own = super().attention(layer), self._keys_of(layer)
        query_norm, key_norm = gemma3.head_norms
        attention = replace(
            gemma3,
            value=gemma3.key if self.attention_k_eq_v and not self.slides(layer) else gemma3.value,
            head_size=own.head_dim or gemma3.head_size,
            key_value_heads=own.num_key_value_heads or gemma3.key_value_heads,
            head_norms=(query_norm, key_norm, NormSpec(None, self.rms_norm_eps)),
        )
        if layer < self._own_caches:
            return attention
        alike = [at for at in range(self._own_caches) if self.slides(at) == self.slides(layer)]
        if not alike:
            raise ValueError("num_kv_shared_layers leaves a type of layer with no cache to share")
        return replace(attention, head_norms=(query_norm,), cache_of_layer=alike[-1])

    def feed_forward(self, layer: int) -> tuple[BlockSpec, ...]:
        is_wide = self.use_double_wide_mlp and layer >= self._own_caches
        mlp = replace(self.mlp(), size=self.intermediate_size * (1 + is_wide))
        if not self.enable_moe_block:
            return (mlp,)
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and their size")
        gain = Stored(f"{LAYER}.router", kind="scale")
        expert = gated_mlp(f"{LAYER}.experts.{{expert}}", self.moe_intermediate_size)
        experts = MoESpec(
            norm=self.norm(f"{LAYER}.pre_feedforward_layernorm_2"),
            is_parallel=True,
            post_norm=self.norm(f"{LAYER}.post_feedforward_layernorm_2"),
            sum_norm=mlp.post_norm,
            router=RouterSpec(
                stored=Stored(f"{LAYER}.router.proj"),
                norm=NormSpec(gain, self.rms_norm_eps, gain_scale=self.hidden_size**-0.5),
                expert_scales=Stored(f"{LAYER}.router", kind="per_expert_scale"),
            ),
            expert=replace(expert, activation=mlp.activation),
            experts=self.num_experts,
            experts_per_token=self.top_k_experts,
        )
        return replace(mlp, post_norm=self.norm(f"{LAYER}.post_feedforward_layernorm_1")), experts

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(ends=("<turn|>",))

    @property
    def _own_caches(self) -> int:
        return max(0, self.num_hidden_layers - self.num_kv_shared_layers)

    def _keys_of(self, layer: int) -> _LayerKeys:
        if self.per_layer_config is not None:
            return self.per_layer_config.get(layer, _LayerKeys())
        if self.slides(layer):
            return _LayerKeys()
        heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _LayerKeys(head_dim=self.global_head_dim, num_key_value_heads=heads)

    def _per_layer_input(self, layer: int, size: int) -> PerLayerInputSpec:
        return PerLayerInputSpec(
            norm=None,
            post_norm=self.norm(f"{LAYER}.post_per_layer_input_norm"),
            gate=Stored(f"{LAYER}.per_layer_input_gate"),
            down=Stored(f"{LAYER}.per_layer_projection"),
            table=Stored("model.embed_tokens_per_layer"),
            projection=Stored("model.per_layer_model_projection"),
            projection_norm=self.norm("model.per_layer_projection_norm"),
            table_tokens=self.vocab_size_per_layer_input,
            size=size,
            layer=layer,
            layers=self.num_hidden_layers,
        )

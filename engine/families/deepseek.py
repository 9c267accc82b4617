"""DeepSeek-V3, and those that took its experts or its attention: Kimi K2, GLM-4.5 and Hy3."""

from dataclasses import replace
from typing import Literal

from pydantic import (
    AliasChoices,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from lockstep.engine.families.blocks.attention import (
    AttentionSpec,
    LatentAttentionSpec,
)
from lockstep.engine.families.blocks.block import BlockSpec
from lockstep.engine.families.blocks.feed_forward import RouterSpec
from lockstep.engine.families.keys import for_layer
from lockstep.engine.families.llama import LAYER, Llama, gated_mlp, mixture
from lockstep.engine.families.mtp import head_after, mtp_head, without_later_layers
from lockstep.engine.families.rope import Share
from lockstep.engine.families.spec import LayerSpec, ModelSpec, MTPSpec
from lockstep.engine.families.stored import Stored, TensorLayout

_INNER_EPSILON = 1e-6  # whatever the config says, in DeepSeek's code and in transformers'


class _SigmoidExpertKeys(Llama):
    """Some dense layers, and then experts chosen by biased sigmoids, beside shared ones."""

    moe_intermediate_size: PositiveInt
    n_routed_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    n_shared_experts: NonNegativeInt | None = 1
    routed_scaling_factor: PositiveFloat = 1.0
    norm_topk_prob: bool = True
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    first_k_dense_replace: NonNegativeInt = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    num_nextn_predict_layers: NonNegativeInt = Field(
        1, le=64, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def spec(self) -> ModelSpec:
        layers, heads = self.num_hidden_layers, self.num_nextn_predict_layers
        return replace(super().spec(), layout=without_later_layers(self.layout(), layers, heads))

    def feed_forward(self, layer: int) -> tuple[BlockSpec, ...]:
        is_dense = layer < self.first_k_dense_replace
        if types := self.mlp_layer_types:
            is_dense = for_layer(types, layer, self.num_hidden_layers, "mlp_layer_types") == "dense"
        return (self.mlp(),) if is_dense else self._experts()

    def mtp_spec(self) -> MTPSpec | None:
        if not self.num_nextn_predict_layers:
            return None
        layer = LayerSpec((self.mixer(0), *self._experts()))
        return mtp_head(self, (layer,), head_after(self.layout(), self.num_hidden_layers))

    def _experts(self) -> tuple[BlockSpec, ...]:
        name, size = f"{LAYER}.mlp", self.moe_intermediate_size
        router = RouterSpec(
            stored=Stored(f"{name}.gate"),
            choice_bias=Stored(f"{name}.gate", kind="e_score_correction_bias"),
            renormalises=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=self.n_group,
            chosen_groups=self.topk_group,
        )
        routed = mixture(self, router, self.n_routed_experts, self.num_experts_per_tok, size)
        if not self.n_shared_experts:
            return (routed,)
        shared = gated_mlp(f"{name}.shared_experts", size * self.n_shared_experts)
        return routed, replace(shared, is_parallel=True, has_bias=self.mlp_bias)


class Glm4Moe(_SigmoidExpertKeys):
    honours_partial_rope = True

    partial_rotary_factor: Share | None = 0.5
    rms_norm_eps: PositiveFloat = 1e-5
    use_qk_norm: bool = False

    def attention(self, layer: int) -> AttentionSpec:
        norms = self.qk_norms() if self.use_qk_norm else ()
        return replace(super().attention(layer), has_output_bias=False, head_norms=norms)


class Hy3(_SigmoidExpertKeys):
    head_dim: PositiveInt | None = 128
    rope_theta: PositiveFloat = 11_158_840.0
    rms_norm_eps: PositiveFloat = 1e-5
    n_routed_experts: PositiveInt = Field(
        validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    n_shared_experts: NonNegativeInt | None = Field(1, validation_alias="num_shared_experts")
    routed_scaling_factor: PositiveFloat = Field(2.826, validation_alias="router_scaling_factor")
    qk_norm: Literal[True] = True
    route_norm: Literal[True] = True
    moe_router_use_sigmoid: Literal[True] = True
    moe_router_enable_expert_bias: Literal[True] = True

    def layout(self) -> TensorLayout:
        return (
            super()
            .layout()
            .then(
                (r"\.mlp\.router\.gate\.", ".mlp.gate."),
                (
                    r"\.mlp\.(expert_bias|e_score_correction_bias)$",
                    ".mlp.gate.e_score_correction_bias",
                ),
                (r"\.shared_mlp\.", ".shared_experts."),
            )
        )

    def attention(self, layer: int) -> AttentionSpec:
        return replace(super().attention(layer), head_norms=self.qk_norms())


class DeepSeekV3(_SigmoidExpertKeys):
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    rope_interleave: bool = True
    routed_scaling_factor: PositiveFloat = 2.5
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    first_k_dense_replace: NonNegativeInt = 3

    def layout(self) -> TensorLayout:
        """transformers renames the layers when it saves Kimi K2.5."""
        return super().layout().then((r"^model\.blocks\.", "model.layers."))

    def mixer(self, layer: int) -> BlockSpec:
        rope, scale = self.rope, (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        if rope.rope_type != "default":
            scale *= rope.yarn_sharpening(rope.mscale_all_dim) ** 2
        return LatentAttentionSpec(
            norm=self.norm(f"{LAYER}.input_layernorm"),
            module=f"{LAYER}.self_attn",
            query_heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_size=self.kv_lora_rank,
            plain_size=self.qk_nope_head_dim,
            rope_size=self.qk_rope_head_dim,
            value_size=self.v_head_dim,
            rope=rope,
            is_rope_interleaved=self.rope_interleave,
            scale=scale,
            inner_epsilon=_INNER_EPSILON,
            has_bias=self.attention_bias,
        )


class Glm4MoeLite(DeepSeekV3):
    q_lora_rank: PositiveInt | None = 768
    qk_nope_head_dim: PositiveInt = 192
    v_head_dim: PositiveInt = 256
    rms_norm_eps: PositiveFloat = 1e-5
    routed_scaling_factor: PositiveFloat = 1.8
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    first_k_dense_replace: NonNegativeInt = 1

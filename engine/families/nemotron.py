"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lockstep.engine.families.blocks.block import BlockSpec, NormSpec
from lockstep.engine.families.blocks.feed_forward import (
    ExpertLatent,
    MLPSpec,
    MoESpec,
    RouterSpec,
)
from lockstep.engine.families.keys import (
    OR_OLD_LAYER_TYPE,
    UnlimitedStep,
)
from lockstep.engine.families.llama import LAYER, Llama, gated_mlp
from lockstep.engine.families.mamba import mamba2
from lockstep.engine.families.mtp import mtp_head
from lockstep.engine.families.spec import LayerSpec, ModelSpec, MTPSpec
from lockstep.engine.families.stored import Stored, TensorLayout

_MIXER = f"{LAYER}.mixer"
_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}

_Kind = Annotated[Literal["linear_attention", "full_attention", "mlp", "moe"], OR_OLD_LAYER_TYPE]
_Kinds = Annotated[
    list[_Kind],
    Field(min_length=1, max_length=4096),
    BeforeValidator(
        lambda it: [_KINDS.get(each, each) for each in it] if isinstance(it, str) else it
    ),
]


class NemotronH(Llama):
    """Its attention has no rope, whatever `rope_theta` says."""

    kinds: _Kinds = Field(
        validation_alias=AliasChoices("layers_block_type", "layer_types", "hybrid_override_pattern")
    )
    mtp_kinds: _Kinds = Field(
        ["full_attention", "moe"],
        validation_alias=AliasChoices("mtp_layers_block_type", "mtp_hybrid_override_pattern"),
    )
    num_hidden_layers: int = 0  # `kinds` decides
    num_nextn_predict_layers: NonNegativeInt = 0
    max_position_embeddings: PositiveInt = 4096
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = Field(
        128, validation_alias=AliasChoices("head_dim", "attention_head_dim")
    )
    rms_norm_eps: PositiveFloat = Field(1e-5, validation_alias="layer_norm_epsilon")
    mamba_num_heads: PositiveInt = 128
    mamba_head_dim: PositiveInt = 64
    ssm_state_size: PositiveInt = 128
    n_groups: PositiveInt = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    conv_kernel: PositiveInt = Field(
        4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel")
    )
    use_conv_bias: bool = Field(
        True, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias")
    )
    use_bias: bool = False
    time_step_limit: UnlimitedStep = Field(
        None, validation_alias=AliasChoices("mamba_dt_limit", "time_step_limit")
    )
    n_routed_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt = 7688
    moe_shared_expert_intermediate_size: PositiveInt = 7688
    moe_latent_size: PositiveInt | None = None
    routed_scaling_factor: PositiveFloat = 1.0
    norm_topk_prob: bool = True
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    n_shared_experts: Literal[1] = 1
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    mamba_proj_bias: Literal[False] = False
    sliding_window: None = None

    @model_validator(mode="after")
    def _count_layers(self) -> "NemotronH":
        self.num_hidden_layers = len(self.kinds)
        return self

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(),
            embedding=Stored("model.embeddings"),
            final_norm=self.norm("model.norm_f"),
            layout=self.layout().then((r"^mtp\.", None)),
        )

    def layout(self) -> TensorLayout:
        return super().layout().then((r"^backbone\.", "model."))

    def layer(self, layer: int) -> LayerSpec:
        return self._layer_of(self.kinds[layer])

    def mtp_spec(self) -> MTPSpec | None:
        if not self.num_nextn_predict_layers:
            return None
        first_head = "|".join(map(str, range(len(self.mtp_kinds))))
        layout = self.layout().then((rf"^mtp\.layers\.({first_head})\.", r"head.layers.\1."))
        return mtp_head(self, tuple(map(self._layer_of, self.mtp_kinds)), layout)

    def _layer_of(self, kind: _Kind) -> LayerSpec:
        norm = self.norm(f"{LAYER}.norm")
        match kind:
            case "linear_attention":
                return LayerSpec((self._mamba(norm),))
            case "full_attention":
                q, k, v, o = (Stored(f"{_MIXER}.{letter}_proj") for letter in "qkvo")
                llama = self.attention(0)
                return LayerSpec(
                    (replace(llama, norm=norm, query=q, key=k, value=v, output=o, rope=None),)
                )
            case "mlp":
                return LayerSpec((replace(_ungated(_MIXER, self.intermediate_size), norm=norm),))
            case "moe":
                size = self.moe_shared_expert_intermediate_size
                shared = replace(_ungated(f"{_MIXER}.shared_experts", size), is_parallel=True)
                return LayerSpec((self._experts(norm), shared))

    def _mamba(self, norm: NormSpec) -> BlockSpec:
        return mamba2(
            _MIXER,
            norm,
            heads=self.mamba_num_heads,
            head_size=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            conv_taps=self.conv_kernel,
            epsilon=self.rms_norm_eps,
            has_conv_bias=self.use_conv_bias,
            has_bias=self.use_bias,
        )

    def _experts(self, norm: NormSpec) -> BlockSpec:
        down, up = (Stored(f"{_MIXER}.fc{n}_latent_proj") for n in (1, 2))
        return MoESpec(
            norm=norm,
            router=RouterSpec(
                stored=Stored(f"{_MIXER}.gate"),
                choice_bias=Stored(f"{_MIXER}.gate", kind="e_score_correction_bias"),
                renormalises=self.norm_topk_prob,
                scale=self.routed_scaling_factor,
                groups=self.n_group,
                chosen_groups=self.topk_group,
            ),
            expert=_ungated(f"{_MIXER}.experts.{{expert}}", self.moe_intermediate_size),
            experts=self.n_routed_experts,
            experts_per_token=self.num_experts_per_tok,
            latent=ExpertLatent(self.moe_latent_size, down, up) if self.moe_latent_size else None,
        )


def _ungated(module: str, size: int) -> MLPSpec:
    return replace(gated_mlp(module, size), gate=None, activation="relu2")

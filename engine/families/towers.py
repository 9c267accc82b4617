"""The vision towers of Idefics3 (SmolVLM), Gemma 3 and Qwen3-VL, from a wrapper's config."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.encoder_blocks import encoder_attention, encoder_mlp, layer_norm
from lockstep.engine.families.family import LayerCount
from lockstep.engine.families.heads import LinearSpec
from lockstep.engine.families.keys import Gelu
from lockstep.engine.families.rope import AxialRope
from lockstep.engine.families.spec import LayerSpec, ModelSpec, ProjectorSpec, VisionSpec
from lockstep.engine.families.stored import Stored, TensorLayout, stacked
from lockstep.engine.multimodal.processors import Gemma3Processor, Idefics3Processor, QwenProcessor

_LAYOUT = TensorLayout(
    renames=(
        (r"^(model\.)?(vision_tower\.|vision_model\.|visual\.)*", ""),
        (r"^head\.", None),  # SigLIP's own pooling
        (r"^multi_modal_projector\.mm_input_projection_weight", "projection.weight"),
    ),
    transposed=r"^projection\.",
)


class Tower(BaseModel):
    """A wrapper's config, as the keys that decide its vision tower."""

    @abstractmethod
    def spec(self, text: ModelSpec, preprocessing: dict[str, Any]) -> VisionSpec: ...


class _Siglip(BaseModel):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: Gelu = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    @property
    def side(self) -> int:
        """In patches."""
        return self.image_size // self.patch_size

    def spec(self) -> ModelSpec:
        name = "encoder.layers.{layer}"
        first, second = (layer_norm(f"{name}.layer_norm{n}", self.layer_norm_eps) for n in "12")
        qkv = [Stored(f"{name}.self_attn.{letter}_proj") for letter in "qkv"]
        shape = self.num_attention_heads, self.hidden_size
        attention = encoder_attention(first, qkv, f"{name}.self_attn.out_proj", *shape)
        mlp = encoder_mlp(
            second, f"{name}.mlp.fc1", f"{name}.mlp.fc2", self.intermediate_size, self.hidden_act
        )
        return ModelSpec(
            vocabulary_size=0,
            hidden_size=self.hidden_size,
            context_length=self.side**2,
            embedding=Stored("embeddings.patch_embedding"),
            position_embedding=Stored("embeddings.position_embedding"),
            positions=self.side**2,
            layers=(LayerSpec((attention, mlp)),) * self.num_hidden_layers,
            final_norm=layer_norm("post_layernorm", self.layer_norm_eps),
            output_head=None,
            layout=_LAYOUT,
        )

    def geometry(self, merge_size: int) -> dict[str, int]:
        if not merge_size or self.side % merge_size:
            raise ValueError(f"{self.side} patches cannot be merged in squares of {merge_size}")
        return {
            "patch_size": self.patch_size,
            "merge_size": merge_size,
            "tile_size": self.image_size,
        }


class _Idefics3Siglip(_Siglip):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class Idefics3Tower(Tower):
    vision_config: _Idefics3Siglip
    scale_factor: PositiveInt = 2

    def spec(self, text: ModelSpec, preprocessing: dict[str, Any]) -> VisionSpec:
        siglip = self.vision_config
        merged = siglip.hidden_size * self.scale_factor**2
        stored = Stored("connector.modality_projection.proj")
        projection = LinearSpec(stored, merged, text.hidden_size, has_bias=False)
        return VisionSpec(
            tower=siglip.spec(),
            processor=Idefics3Processor(**preprocessing | siglip.geometry(self.scale_factor)),
            projectors=(ProjectorSpec(layer=siglip.num_hidden_layers - 1, linears=(projection,)),),
        )


class Gemma3Tower(Tower):
    vision_config: _Siglip
    mm_tokens_per_image: PositiveInt = 256

    def spec(self, text: ModelSpec, preprocessing: dict[str, Any]) -> VisionSpec:
        siglip = self.vision_config
        sizes = siglip.hidden_size, text.hidden_size
        norm = Stored("multi_modal_projector.mm_soft_emb_norm")
        projector = ProjectorSpec(
            layer=siglip.num_hidden_layers - 1,
            averages=True,
            merged_norm=NormSpec(norm, siglip.layer_norm_eps, gain_offset=1.0),
            linears=(LinearSpec(Stored("projection"), *sizes, has_bias=False),),
        )
        geometry = siglip.geometry(siglip.side // math.isqrt(self.mm_tokens_per_image))
        return VisionSpec(
            tower=siglip.spec(),
            processor=Gemma3Processor(**preprocessing | geometry),
            projectors=(projector,),
            are_tokens_bidirectional=True,
        )


class _AxialRopeKeys(BaseModel):
    rope_type: Literal["axial"] = "axial"
    rope_theta: PositiveFloat = 10_000.0


class _QwenViT(BaseModel):
    depth: LayerCount = 27
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_heads: PositiveInt = 16
    in_channels: Literal[3] = 3
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    num_position_embeddings: PositiveInt = 2304
    hidden_act: Gelu = "gelu_pytorch_tanh"
    deepstack_visual_indexes: list[NonNegativeInt] = [8, 16, 24]
    rope_parameters: _AxialRopeKeys | None = None


class Qwen3VLTower(Tower):
    vision_config: _QwenViT

    def spec(self, text: ModelSpec, preprocessing: dict[str, Any]) -> VisionSpec:
        vit = self.vision_config
        geometry = {"patch_size": vit.patch_size, "merge_size": vit.spatial_merge_size}
        processor = QwenProcessor(**preprocessing | geometry)
        deep = [
            self._merger(f"deepstack_merger_list.{number}", layer, text)
            for number, layer in enumerate(self._deep_layers())
        ]
        if len(deep) >= len(text.layers) or any(each.layer >= vit.depth for each in deep):
            raise ValueError("deepstack_visual_indexes goes past the layers that there are")
        rope = text.attention[0].rope
        return VisionSpec(
            tower=self._tower(processor.most_patches),
            processor=processor,
            frames=vit.temporal_patch_size,
            projectors=(
                replace(self._merger("merger", vit.depth - 1, text), merged_norm=None),
                *deep,
            ),
            mrope_section=(rope and rope.mrope_section) or self._default_section(),
        )

    def _deep_layers(self) -> list[int]:
        return self.vision_config.deepstack_visual_indexes

    def _default_section(self) -> tuple[int, ...]:
        return 24, 20, 20

    def _tower(self, most_patches: int) -> ModelSpec:
        vit, name = self.vision_config, "blocks.{layer}"
        first, second = (layer_norm(f"{name}.norm{number}", 1e-6) for number in "12")
        qkv = stacked(f"{name}.attn.qkv", *[vit.hidden_size] * 3)
        attention = encoder_attention(
            first, qkv, f"{name}.attn.proj", vit.num_heads, vit.hidden_size
        )
        rope = AxialRope(rope_theta=(vit.rope_parameters or _AxialRopeKeys()).rope_theta)
        mlp = encoder_mlp(
            second,
            f"{name}.mlp.linear_fc1",
            f"{name}.mlp.linear_fc2",
            vit.intermediate_size,
            vit.hidden_act,
        )
        return ModelSpec(
            vocabulary_size=0,
            hidden_size=vit.hidden_size,
            context_length=most_patches,
            embedding=Stored("patch_embed.proj"),
            position_embedding=Stored("pos_embed"),
            positions=vit.num_position_embeddings,
            layers=(LayerSpec((replace(attention, rope=rope), mlp)),) * vit.depth,
            final_norm=layer_norm("merger.norm", 1e-6),
            output_head=None,
            layout=_LAYOUT,
        )

    def _merger(self, name: str, layer: int, text: ModelSpec) -> ProjectorSpec:
        size = self.vision_config.hidden_size * self.vision_config.spatial_merge_size**2
        return ProjectorSpec(
            layer=layer,
            merged_norm=layer_norm(f"{name}.norm", 1e-6),
            linears=(
                LinearSpec(Stored(f"{name}.linear_fc1"), size, size, "gelu"),
                LinearSpec(Stored(f"{name}.linear_fc2"), size, text.hidden_size),
            ),
        )


class Qwen35Tower(Qwen3VLTower):
    def _deep_layers(self) -> list[int]:
        return []

    def _default_section(self) -> tuple[int, ...]:
        return 11, 11, 10

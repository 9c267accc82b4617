"""ChatGLM2 and ChatGLM3."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from lockstep.engine.errors import StartupError
from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import NormSpec
from lockstep.engine.families.blocks.feed_forward import MLPSpec
from lockstep.engine.families.family import Family, LayerCount
from lockstep.engine.families.rope import Rope
from lockstep.engine.families.spec import LayerSpec, ModelSpec
from lockstep.engine.families.stored import Stored, grouped, half_split, stacked
from lockstep.engine.text.conventions import Conventions

_LAYER = "transformer.encoder.layers.{layer}"
_APPENDED = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_TOKENIZER_CODE = "tokenization_chatglm.py"
_VERSION = re.compile(r"(?:chatglm|codegeex)[-_]?([23])(?![\db])", re.IGNORECASE)


class ChatGLM2(Family):
    padded_vocab_size: PositiveInt
    hidden_size: PositiveInt
    ffn_hidden_size: PositiveInt
    num_layers: LayerCount
    num_attention_heads: PositiveInt
    kv_channels: PositiveInt = 128
    multi_query_attention: bool = False
    multi_query_group_num: PositiveInt = 1
    seq_length: PositiveInt = 2048
    layernorm_epsilon: PositiveFloat = 1e-5
    rope_ratio: PositiveFloat = 1.0
    add_qkv_bias: bool = False
    add_bias_linear: Literal[False] = False
    rmsnorm: Literal[True] = True
    post_layer_norm: Literal[True] = True
    apply_residual_connection_post_layernorm: Literal[False] = False
    pre_seq_len: None = None
    quantization_bit: Literal[0] = 0

    @classmethod
    def version(cls, config: dict[str, Any], folders: list[Path]) -> type[Family]:
        """ChatGLM2 or 3, which have the same keys and tensors, but other rope and tokens."""
        signs = _versions_stated(config, folders) or _versions_named(folders)
        if len(versions := set(signs.values())) == 1:
            return ChatGLM3 if versions == {"3"} else ChatGLM2
        problem = ", but ".join(f"{source} says {version}" for source, version in signs.items())
        remedy = (
            f"nothing says which: add its {_TOKENIZER_CODE}, or set _name_or_path in config.json "
            "to the release's name, such as THUDM/chatglm3-6b"
        )
        raise StartupError(f"{folders[0]} may be ChatGLM2 or ChatGLM3; {problem or remedy}")

    @property
    def rope(self) -> Rope:
        return Rope(rope_type="linear", factor=self.rope_ratio)

    def spec(self) -> ModelSpec:
        heads, size = self.num_attention_heads, self.kv_channels
        groups = self.multi_query_group_num if self.multi_query_attention else heads
        name = f"{_LAYER}.self_attention.query_key_value"
        if self.multi_query_attention:
            query, key, value = stacked(name, heads * size, groups * size, groups * size)
        else:
            query, key, value = grouped(name, heads, size, size, size)
        gate, up = stacked(
            f"{_LAYER}.mlp.dense_h_to_4h", self.ffn_hidden_size, self.ffn_hidden_size
        )
        attention = AttentionSpec(
            norm=self._norm(f"{_LAYER}.input_layernorm"),
            query=query.reordered(half_split(heads, size, rotated=size // 2)),
            key=key.reordered(half_split(groups, size, rotated=size // 2)),
            value=value,
            output=Stored(f"{_LAYER}.self_attention.dense"),
            query_heads=heads,
            key_value_heads=groups,
            head_size=size,
            rope=self.rope,
            rotated_share=0.5,
            has_qkv_bias=self.add_qkv_bias,
        )
        mlp = MLPSpec(
            norm=self._norm(f"{_LAYER}.post_attention_layernorm"),
            gate=gate,
            up=up,
            down=Stored(f"{_LAYER}.mlp.dense_4h_to_h"),
            size=self.ffn_hidden_size,
        )
        return ModelSpec(
            vocabulary_size=self.padded_vocab_size,
            hidden_size=self.hidden_size,
            context_length=self.seq_length,
            embedding=Stored("transformer.embedding.word_embeddings"),
            layers=(LayerSpec((attention, mlp)),) * self.num_layers,
            final_norm=self._norm("transformer.encoder.final_layernorm"),
            output_head=Stored("transformer.output_layer"),
            unused=("lm_head.weight",),
        )

    def _norm(self, name: str) -> NormSpec:
        return NormSpec(Stored(name), self.layernorm_epsilon)

    def conventions(self, folder: Path) -> Conventions:
        return Conventions(
            chat_format="chatglm2",
            overrides_template=True,
            prefix=("[gMASK]", "sop"),
            appended=_APPENDED,
            never_matched=("sop", "eop"),
        )


class ChatGLM3(ChatGLM2):
    @property
    def rope(self) -> Rope:
        return Rope(rope_theta=10_000 * self.rope_ratio)

    def conventions(self, folder: Path) -> Conventions:
        ends = ("<|user|>", "<|observation|>")
        return replace(
            super().conventions(folder),
            chat_format="chatglm3",
            appended=_APPENDED + _ROLES,
            ends=ends,
        )


def _versions_stated(config: dict[str, Any], folders: list[Path]) -> dict[str, str]:
    """The version that each source gives. Only the third's tokenizer files mention its roles."""
    stated = {}
    if version := _version_in(str(config.get("_name_or_path"))):
        stated[f"_name_or_path in {folders[0] / 'config.json'}"] = version
    for folder in folders:
        for path in (folder / _TOKENIZER_CODE, folder / "tokenizer_config.json"):
            if path.is_file() and b"<|user|>" in path.read_bytes():
                stated[str(path)] = "3"
            elif path.is_file() and path.name == _TOKENIZER_CODE:
                stated[str(path)] = "2"
    return stated


def _versions_named(folders: list[Path]) -> dict[str, str]:
    """The version in each folder's name. A hub snapshot has its repository's."""
    named = (
        folder.parents[1] if folder.parent.name == "snapshots" else folder for folder in folders
    )
    return {str(folder): version for folder in named if (version := _version_in(folder.name))}


def _version_in(name: str) -> str | None:
    return next(reversed(_VERSION.findall(name)), None)

"""Which family reads which `model_type`."""

from pathlib import Path

from lockstep.engine.errors import StartupError
from lockstep.engine.families.baichuan import Baichuan
from lockstep.engine.families.bert import Bert, Roberta
from lockstep.engine.families.chatglm import ChatGLM2
from lockstep.engine.families.deepseek import DeepSeekV3, Glm4Moe, Glm4MoeLite, Hy3
from lockstep.engine.families.falcon import Falcon
from lockstep.engine.families.family import Family
from lockstep.engine.families.gemma import Gemma, Gemma2, Gemma3, Gemma4
from lockstep.engine.families.gpt import GPT2, GPTNeoX
from lockstep.engine.families.gpt_oss import GptOss
from lockstep.engine.families.granite import Granite, GraniteMoe, GraniteMoeHybrid
from lockstep.engine.families.internlm import InternLM, InternLM2
from lockstep.engine.families.llama import Llama, Ministral3, Mistral, Mixtral
from lockstep.engine.families.minimax import MiniMaxM2
from lockstep.engine.families.nemotron import NemotronH
from lockstep.engine.families.olmo import Olmo2, Olmo3
from lockstep.engine.families.phi3 import Phi3
from lockstep.engine.families.qwen import Qwen, Qwen2, Qwen3, Qwen3Moe, Qwen3VL
from lockstep.engine.families.qwen3_next import Qwen3Next, Qwen35, Qwen35Moe
from lockstep.engine.families.smollm3 import SmolLM3
from lockstep.engine.families.towers import (
    Gemma3Tower,
    Idefics3Tower,
    Qwen3VLTower,
    Qwen35Tower,
    Tower,
)
from lockstep.engine.families.yuan import Yuan

FAMILIES: dict[str, type[Family]] = {
    "baichuan": Baichuan,
    "bert": Bert,
    "chatglm": ChatGLM2,
    "deepseek_v3": DeepSeekV3,
    "falcon": Falcon,
    "gemma": Gemma,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
    "gpt2": GPT2,
    "gpt_neox": GPTNeoX,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteMoeHybrid,
    "hy_v3": Hy3,
    "internlm": InternLM,
    "internlm2": InternLM2,
    "kimi_k2": DeepSeekV3,
    "llama": Llama,
    "minimax_m2": MiniMaxM2,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "qwen": Qwen,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl_text": Qwen3VL,
    "refinedweb": Falcon,
    "refinedwebmodel": Falcon,
    "roberta": Roberta,
    "smollm3": SmolLM3,
    "xlm-roberta": Roberta,
    "yuan": Yuan,
}

WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "kimi_k25": "kimi_k2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
}
"""Multimodal types. Each gives its `text_config`'s default type."""

TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3Tower,
    "idefics3": Idefics3Tower,
    "qwen3_5": Qwen35Tower,
    "qwen3_5_moe": Qwen35Tower,
    "qwen3_vl": Qwen3VLTower,
}
"""Those of them that take images. The others are served as text models."""


def family_for(model_type: object, config_path: Path) -> type[Family]:
    if (family := FAMILIES.get(str(model_type).lower())) is None:
        supported = ", ".join(sorted(FAMILIES | WRAPPERS))
        raise StartupError(f"{config_path}: model_type is {model_type!r}, not one of {supported}")
    return family

"""Which family reads which `model_type`."""

from pathlib import Path

from lockstep.engine.errors import StartupError
from lockstep.engine.families.baichuan import Baichuan
from lockstep.engine.families.chatglm import ChatGLM2
from lockstep.engine.families.falcon import Falcon
from lockstep.engine.families.family import Family
from lockstep.engine.families.internlm import InternLM, InternLM2
from lockstep.engine.families.llama import Gemma, Llama, Mistral, Mixtral
from lockstep.engine.families.qwen import Qwen, Qwen2, Qwen3
from lockstep.engine.families.yuan import Yuan

FAMILIES: dict[str, type[Family]] = {
    "baichuan": Baichuan,
    "chatglm": ChatGLM2,
    "falcon": Falcon,
    "gemma": Gemma,
    "internlm": InternLM,
    "internlm2": InternLM2,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen": Qwen,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "refinedweb": Falcon,
    "refinedwebmodel": Falcon,
    "yuan": Yuan,
}


def family_for(model_type: object, config_path: Path) -> type[Family]:
    if (family := FAMILIES.get(str(model_type).lower())) is None:
        raise StartupError(
            f"{config_path}: model_type is {model_type!r}, not one of {', '.join(FAMILIES)}"
        )
    return family

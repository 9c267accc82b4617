"""The chat templates in `templates/`, for checkpoints that have none of their own."""

import re
from importlib.resources import files
from pathlib import Path

from lockstep.engine.files import read_optional_json
from lockstep.engine.text.conventions import TURN_ENDS
from lockstep.engine.text.tokenizer import Tokenizer

# Llama's architecture carries many formats. The first of these tokens that exists tells which.
_FORMAT_BY_TOKEN = {
    "<|start_header_id|>": "llama3",
    "<|im_start|>": "chatml",
    "<eoa>": "internlm",
    "<|EOT|>": "deepseek",
    "<s>": "llama2",
}
_OTHER_NEEDS = {
    "baichuan": "user_token",
    "chatglm2": "[gMASK]",
    "chatglm3": "<|user|>",
    "gemma": "<start_of_turn>",
    "mistral": "<s>",
    "qwen": "<|im_start|>",
    "yuan": "<sep>",
}
STOP_STRINGS = {"falcon": ["\nUser"]}  # it has no token that ends a turn
TAKE_PREFIX = ("chatglm2", "chatglm3")  # their first tokens have no spelling that text could hold

# Base models have these formats' tokens too, so a format is guessed only for a tuned model.
_GUESSED = (None, "gemma", "mistral")
_TUNED_NAME = re.compile(r"chat|instruct|-it(?![a-z])")
# The other formats are their families' own, which only a base release goes without.
_BASE_NAME = re.compile(r"[-_]base(?![a-z])|^(baichuan|falcon|internlm|qwen)-[\d._]+b$")


def format_name(tokenizer: Tokenizer, model: Path) -> str | None:
    """The format for the checkpoint in the folder `model`. A base model has none."""
    own, names = tokenizer.conventions.chat_format, _names_of(model)
    if own not in _GUESSED:
        return None if _BASE_NAME.search(names[0]) else own
    if not (any(map(_TUNED_NAME.search, names)) or _ends_turns(tokenizer, model)):
        return None
    fitting = (
        name for token, name in _FORMAT_BY_TOKEN.items() if token in tokenizer.vocabulary.added
    )
    return own or next(fitting, None)


def _names_of(model: Path) -> list[str]:
    """The model's names, in lower case: its folder's or repository's, then its config's."""
    folder = model.parent if model.name == "original" else model  # Meta's layout, on the hub
    folder = folder.parents[1] if folder.parent.name == "snapshots" else folder
    saved = str(read_optional_json(model / "config.json").get("_name_or_path"))
    names = (folder.name.rpartition("--")[2], model.resolve().name, Path(saved).name)
    return [name.lower() for name in names]


def _ends_turns(tokenizer: Tokenizer, model: Path) -> bool:
    """Whether the publisher has replies end on a token that ends a turn."""
    ends = [tokenizer.vocabulary.id_of(tokenizer.named_tokens.get("eos_token", ""))]
    for file in ("config.json", "generation_config.json"):
        named = read_optional_json(model / file).get("eos_token_id")
        ends += named if isinstance(named, list) else [named]
    added = tokenizer.vocabulary.added
    return any(added[spelling] in ends for spelling in TURN_ENDS if spelling in added)


def format_source(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.jinja").read_text("utf-8")


def format_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".jinja") for file in (files(__package__) / "templates").iterdir()
    )


def missing_token(name: str, tokenizer: Tokenizer) -> str | None:
    """A control token that the format cannot do without, if the tokenizer does not have it."""
    needed = {format: token for token, format in _FORMAT_BY_TOKEN.items()} | _OTHER_NEEDS
    known = tokenizer.vocabulary.added.keys() | tokenizer.named_tokens.keys()
    return needed[name] if name in needed and needed[name] not in known else None

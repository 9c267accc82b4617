"""The chat templates in `formats/`, for checkpoints that have none of their own."""

from importlib.resources import files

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


def format_name(tokenizer: Tokenizer) -> str | None:
    fitting = (
        name for token, name in _FORMAT_BY_TOKEN.items() if token in tokenizer.vocabulary.added
    )
    return tokenizer.conventions.chat_format or next(fitting, None)


def format_source(name: str) -> str:
    return (files(__package__) / "formats" / f"{name}.jinja").read_text("utf-8")


def format_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".jinja") for file in (files(__package__) / "formats").iterdir()
    )


def missing_token(name: str, tokenizer: Tokenizer) -> str | None:
    """A control token that the format cannot do without, if the tokenizer does not have it."""
    needed = {format: token for token, format in _FORMAT_BY_TOKEN.items()} | _OTHER_NEEDS
    known = tokenizer.vocabulary.added.keys() | tokenizer.named_tokens.keys()
    return needed[name] if name in needed and needed[name] not in known else None

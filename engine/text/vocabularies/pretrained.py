"""Has transformers build the tokenizer of a folder with a `tokenizer.json` or a `vocab.json`.

`AutoTokenizer` is not asked, for two reasons. It imports PyTorch, which a gateway otherwise never
loads. And the class that it picks replaces a `tokenizer.json`'s rules for splitting text with its
own, so that SmolLM2, for one, gets ids that it was not trained on.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers

from lockstep.engine.files import read_optional_json, require_file
from lockstep.engine.text.tokenizer_config import AddedToken, TokenizerConfig

_KEEPS_THE_FILE = "TokenizersBackend"  # the class that only adds the config's tokens
_CLASS_BY_MODEL_TYPE = {"qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_NAME_OTHER_FILES = ("auto_map", "fast_tokenizer_files")


def from_tokenizer_json(
    path: Path, content: bytes, config: TokenizerConfig
) -> tokenizers.Tokenizer:
    """The file's tokenizer. transformers is slow to import, so is used only if it would differ."""
    backend = tokenizers.Tokenizer.from_buffer(content)
    name = _named_class(config) if _changes_spaces(config, backend) else None
    if name is None and _has_every_token(backend, config):
        return backend
    return _build(name or _KEEPS_THE_FILE, path.parent, {"tokenizer.json": content})


def from_vocab_json(path: Path, content: bytes, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """The file's tokenizer, with its class's rules for splitting text, since it has none."""
    model_type = read_optional_json(path.with_name("config.json")).get("model_type", "")
    name = _CLASS_BY_MODEL_TYPE.get(model_type) or _named_class(config) or "GPT2Tokenizer"
    lines = require_file(path.with_name("merges.txt")).read_text("utf-8-sig").split("\n")
    merges = "\n".join(filter(str.strip, lines)).encode()
    backend = _build(name, path.parent, {"vocab.json": content, "merges.txt": merges})
    if backend.get_vocab_size() < len(json.loads(content)):
        raise ValueError(f"its tokenizer_class, {name}, does not read a vocab.json")
    return backend


def _named_class(config: TokenizerConfig) -> str | None:
    """The config's class, unless it has no rules of its own or is only in the checkpoint's code."""
    import transformers

    name = (config.tokenizer_class or "").removesuffix("Fast")
    is_known = name.endswith("Tokenizer") and hasattr(transformers, name)
    return name if is_known and name != "PreTrainedTokenizer" else None


def _changes_spaces(config: TokenizerConfig, backend: tokenizers.Tokenizer) -> bool:
    """Whether the config puts a first space elsewhere than the file does."""
    first = "".join(backend.encode("a", add_special_tokens=False).tokens)[:1]
    is_llama_s = (config.tokenizer_class or "").startswith(("Llama", "CodeLlama"))
    if is_llama_s and backend.token_to_id("▁") is None:
        return False  # DeepSeek names that class for a byte-level file, whose spaces it would lose
    asked = config.add_prefix_space
    return asked not in (None, first in ("▁", "Ġ")) or (config.legacy is False and first == "▁")


def _has_every_token(backend: tokenizers.Tokenizer, config: TokenizerConfig) -> bool:
    added = {
        token: AddedToken.model_validate(each, from_attributes=True)
        for token, each in backend.get_added_tokens_decoder().items()
    }
    spellings = {each.content for each in added.values()}
    return spellings.issuperset(config.special_tokens) and all(
        added.get(token) == each for token, each in config.added_tokens_decoder.items()
    )


def _build(name: str, folder: Path, files: dict[str, bytes]) -> tokenizers.Tokenizer:
    """Have transformers read copies, so that it meets no code, rival file or byte-order mark."""
    import transformers

    with TemporaryDirectory(prefix="lockstep-tokenizer-") as copies:
        for file, content in files.items():
            Path(copies, file).write_bytes(content)
        for file in _SETTINGS_FILES:
            settings = read_optional_json(folder / file)
            kept = {key: value for key, value in settings.items() if key not in _NAME_OTHER_FILES}
            Path(copies, file).write_text(json.dumps(kept))
        backend: tokenizers.Tokenizer = (
            getattr(transformers, name).from_pretrained(copies).backend_tokenizer
        )
    return backend

"""From the name of a model or a tokenizer to its files, or to what was given by mistake."""

import fnmatch
import glob
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from lockstep.engine.checkpoint.hub import HubError, Repository, read_only_snapshot
from lockstep.engine.checkpoint.weight_names import (
    META_SHARDS,
    shard_names,
    weight_entries,
    weight_paths,
)
from lockstep.engine.errors import StartupError

_CONFIGS = ("config.json", "params.json")
_USUAL_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "*.tiktoken")
# Fetched only for want of the others.
_RARE_TOKENIZERS = ("tiktoken.model", "vocab.json", "tokenizer.model.v*")
_TOKENIZER_FILES = _USUAL_TOKENIZERS + _RARE_TOKENIZERS  # best first
_SMALL_FILES = (
    *_CONFIGS,
    "generation_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
    *_USUAL_TOKENIZERS,
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "tokenization_chatglm.py",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("*_Pooling/config.json", "*_LogitScore/config.json", "*_Dense/*"),
)
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pth", ".pt"}
_NO_GGUF = (
    "GGUF is not supported: name the safetensors model that it was made from, "
    "with --quantization to make it smaller"
)


def locate(
    model: str, revision: str | None = None, weights: bool = True, cache: str | None = None
) -> Path:
    """A model's folder. A hub name is downloaded, unless the hub's cache has it."""
    folder = _small_files(model, revision, cache)
    if _is_folder(model):
        refuse_other_contents(model, [path.name for path in folder.iterdir()])
    elif not (_describes_a_model(folder) or _holds_weights(folder)):
        with suppress(HubError):  # the list would only make for a better message
            refuse_other_contents(model, Repository(model, folder.name).file_names(attempts=1))
    return with_weights(model, folder, cache) if weights else folder


def with_weights(model: str, folder: Path, cache: str | None = None) -> Path:
    """The model that `locate` found in `folder`, at that commit, with its weights."""
    if _is_folder(model) or _holds_weights(folder):
        return folder
    repository = Repository(model, folder.name, cache)
    try:
        folder = _download_small_files(repository)  # elsewhere, if the first cache is read-only
        if not _holds_weights(folder):
            _download_weights(repository, folder)
    except HubError:
        if not any(folder.glob(META_SHARDS)):  # only the hub knows whether these are all of them
            raise
    return folder


def tokenizer_folder(named: str) -> Path:
    """The folder of a file, a folder, or a hub name with an optional `@revision`."""
    if (path := Path(named).expanduser()).is_file():
        return path.absolute().parent
    name, _, revision = (named, "", "") if path.exists() else named.partition("@")
    return _small_files(name, revision or None)


def locate_tokenizer(named: str | None, folders: list[Path]) -> Path:
    """The tokenizer's own file: the one `named`, or else the first in `folders`."""
    if named is not None:
        if (path := Path(named).expanduser()).is_file():
            return path.absolute()
        folders = [tokenizer_folder(named)]
    for folder in folders:
        if found := _first_in(folder, _TOKENIZER_FILES):
            return found
    raise StartupError(
        f"{folders[0] / 'tokenizer.json'} is missing, and there is no tokenizer.model, vocab.json "
        "or .tiktoken file: name one with --tokenizer"
    )


def _small_files(model: str, revision: str | None, cache: str | None = None) -> Path:
    if _is_folder(model):
        if revision is not None:
            raise StartupError(f"{model} is a folder, so it has no revision {revision!r}")
        return Path(model).expanduser().absolute()
    refuse_file(model)
    if cache is None and (folder := read_only_snapshot(model, revision)):
        return folder
    return _download_small_files(Repository(model, revision, cache))


def _download_small_files(repository: Repository) -> Path:
    folder = repository.download(_SMALL_FILES)
    if not _first_in(folder, _USUAL_TOKENIZERS):
        replace(repository, revision=folder.name).download([*_RARE_TOKENIZERS, "merges.txt"])
    return folder


def _download_weights(repository: Repository, folder: Path) -> None:
    """Just the files that loading will read."""
    names = repository.file_names()
    refuse_other_contents(repository.name, names)
    for entry in weight_entries(folder):
        if entry in names:
            repository.download([glob.escape(entry)])
            # An index may outlive its shards, when they are converted to another format.
            if shards := set(shard_names(folder, entry)).intersection(names):
                repository.download(map(glob.escape, shards))
                return
    if fnmatch.filter(names, META_SHARDS):
        repository.download([META_SHARDS])


def _describes_a_model(folder: Path) -> bool:
    return bool(_first_in(folder, _CONFIGS) and _first_in(folder, _TOKENIZER_FILES))


def _holds_weights(folder: Path) -> bool:
    return bool(paths := weight_paths(folder)) and all(map(Path.exists, paths))


def _is_folder(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def _first_in(folder: Path, patterns: tuple[str, ...]) -> Path | None:
    return next((path for pattern in patterns for path in sorted(folder.glob(pattern))), None)


def refuse_file(model: str) -> None:
    """Refuse a `model` that is no folder, unless it can be a name on the hub."""
    path = Path(model).expanduser()
    if path.suffix.lower() == ".gguf" or "gguf:" in model.lower() or _starts_as_gguf(path):
        raise StartupError(f"{model} is a GGUF file, and {_NO_GGUF}")
    if path.suffix.lower() in (".yaml", ".yml"):
        raise StartupError(f"{model} is not a model: give a file of settings with --config")
    if path.exists():
        raise StartupError(f"{model} is a file: name the folder that holds it")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"there is no folder {model}")


def refuse_other_contents(model: str, names: Collection[str]) -> None:
    """Refuse a folder or repository whose file `names` show that it is no model of ours."""
    paths = (PurePosixPath(name.lower()) for name in names)
    suffixes = {path.suffix for path in paths}
    if ".gguf" in suffixes and not suffixes & _WEIGHT_SUFFIXES:
        raise StartupError(f"{model} holds only GGUF weights, and {_NO_GGUF}")
    if "adapter_config.json" in names and "config.json" not in names:
        raise StartupError(
            f"{model} is a LoRA adapter: serve its base, with --enable-lora and --lora-modules"
        )


def _starts_as_gguf(path: Path) -> bool:
    """Ollama keeps such files with no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"

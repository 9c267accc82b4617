"""From the name of a model or a tokenizer to its files."""

from pathlib import Path

from lockstep.engine.errors import StartupError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "*.tiktoken")
_SMALL_FILES = ["*.json", "*.jinja", "tokenization_chatglm.py", *_TOKENIZER_FILES]
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "consolidated.*.pth")  # best first


def locate(
    model: str, revision: str | None = None, weights: bool = True, cache: str | None = None
) -> Path:
    """A folder is used in place. A hub name is downloaded, unless the hub's cache has it."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise StartupError(f"{model} is a folder, so it has no revision {revision!r}")
        return path.absolute()
    if path.exists():
        raise StartupError(f"{model} is a file: name the folder that holds it")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"there is no folder {model}")

    # Slow to import, and most processes never need it.
    from huggingface_hub import snapshot_download

    def download(patterns: list[str]) -> Path:
        try:
            return Path(
                snapshot_download(
                    model,
                    revision=revision,
                    cache_dir=cache,
                    allow_patterns=patterns,
                    ignore_patterns="*/*",
                )
            )
        except Exception as error:  # the hub's client raises its HTTP library's errors, too
            cause = " ".join(str(error).split())
            raise StartupError(
                f"{model} is not a folder, and the hub did not supply it: {cause}"
            ) from error

    folder = download(_SMALL_FILES)
    for pattern in _WEIGHT_FILES if weights else ():
        if any((folder := download([pattern])).glob(pattern)):
            break
    return folder


def locate_tokenizer(named: str | None, folders: list[Path]) -> Path:
    """The tokenizer's own file: the one `named`, or else the first in `folders`."""
    if named is not None:
        if (path := Path(named).expanduser()).is_file():
            return path.absolute()
        name, _, revision = (named, "", "") if path.exists() else named.partition("@")
        folders = [locate(name, revision or None, weights=False)]
    for folder in folders:
        for pattern in _TOKENIZER_FILES:
            if found := sorted(folder.glob(pattern)):
                return found[0]
    raise StartupError(
        f"{folders[0] / 'tokenizer.json'} is missing, and there is no tokenizer.model or "
        ".tiktoken file: name one with --tokenizer"
    )

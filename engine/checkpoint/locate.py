"""From a model's name to the folder that holds it."""

from pathlib import Path

from huggingface_hub import snapshot_download

from lockstep.engine.errors import StartupError

_WANTED = ["*.json", "*.safetensors", "*.jinja"]
_UNWANTED = ["*/*", "consolidated*"]  # other formats of the same weights


def locate(model: str, revision: str | None = None) -> Path:
    """A folder is used in place. A hub name is downloaded, unless the hub's cache has it."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise StartupError(f"{model} is a folder, so it has no revision {revision!r}")
        return path.absolute()
    if path.exists():
        raise StartupError(f"{model} is a file: name the folder that holds config.json")
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise StartupError(f"there is no folder {model}")
    try:
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=_WANTED, ignore_patterns=_UNWANTED
            )
        )
    except Exception as error:  # the hub's client raises its HTTP library's errors, too
        cause = " ".join(str(error).split())
        raise StartupError(
            f"{model} is not a folder, and the hub did not supply it: {cause}"
        ) from error

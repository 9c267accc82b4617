"""Names what was given in place of a model, when it is something that people often give."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from lockstep.engine.errors import StartupError

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pth", ".pt"}
_NO_GGUF = (
    "GGUF is not supported: name the safetensors model that it was made from, "
    "with --quantization to make it smaller"
)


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
            f"{model} is a LoRA adapter, which is not supported: merge it into its base model"
        )


def _starts_as_gguf(path: Path) -> bool:
    """Ollama keeps such files with no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"

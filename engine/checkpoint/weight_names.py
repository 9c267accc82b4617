"""The names under which a checkpoint keeps its weights, for both downloading and loading."""

from pathlib import Path, PurePosixPath

from lockstep.engine.errors import StartupError
from lockstep.engine.files import read_json, read_optional_json

META_SHARDS = "consolidated.[0-9][0-9].pth"

_INDEX = ".index.json"


def weight_paths(folder: Path) -> list[Path]:
    """The files that hold Hugging Face's weights, or should. Empty if there is no sign of any.

    A hub snapshot may hold the index of a format whose shards were never fetched.
    """
    choices = [
        [folder / name for name in shard_names(folder, entry)]
        for entry in weight_entries(folder)
        if (folder / entry).exists() or (folder / entry).is_symlink()
    ]
    begun = (paths for paths in choices if any(map(Path.exists, paths)))
    return next(begun, choices[0] if choices else [])


def weight_entries(folder: Path) -> list[str]:
    """The files where Hugging Face's weights may begin, best first: all in one, or an index."""
    if named := read_optional_json(folder / "config.json").get("transformers_weights"):
        return [_inside(str(named), folder / "config.json")]
    names = ["model.safetensors", "pytorch_model.bin"]
    if gptq := read_optional_json(path := folder / "quantize_config.json"):
        usual = f"gptq_model-{gptq.get('bits')}bit-{gptq.get('group_size')}g"  # AutoGPTQ's name
        stem = _inside(str(gptq.get("model_file_base_name") or usual), path)
        names += [stem + suffix for suffix in (".safetensors", ".bin", ".pt")]
    return [name + suffix for name in names for suffix in ("", _INDEX)]


def shard_names(folder: Path, entry: str) -> list[str]:
    """The files that an index lists. Any other entry stands for itself."""
    if not entry.endswith(_INDEX):
        return [entry]
    index = folder / entry
    if not isinstance(files := read_json(index).get("weight_map"), dict) or not files:
        raise StartupError(f"{index} has no weight_map")
    return sorted({_inside(name, index) for name in set(map(str, files.values()))})


def _inside(name: str, source: Path) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise StartupError(f"{source} names {name}, which is outside its folder")
    return str(path)

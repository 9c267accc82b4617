"""Hugging Face's layout: config.json, and safetensors or `.bin` files, sharded or not."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from lockstep.engine.checkpoint.files import read_json, require_file
from lockstep.engine.checkpoint.format import Format, parse
from lockstep.engine.checkpoint.quantisation import Quantisation, read_quantisation
from lockstep.engine.errors import StartupError
from lockstep.engine.families.family import Family
from lockstep.engine.families.registry import family_for

if TYPE_CHECKING:
    from torch import Tensor

    from lockstep.engine.checkpoint.tensors import Pieces

_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")


class HuggingFace(Format):
    name = "Hugging Face"

    def family(self, tokenizer: str | None) -> Family:
        config = read_json(path := self.folder / "config.json")
        return parse(family_for(config.get("model_type"), path), config, path)

    def quantisation(self) -> Quantisation | None:
        return read_quantisation(self.folder)

    def weight_files(self) -> list[Path]:
        """A hub snapshot may hold the index of a format whose shards were never fetched."""
        choices = [files for name in _WEIGHT_NAMES if (files := self._files_called(name))]
        if not choices:
            raise StartupError(
                f"{self.folder / _WEIGHT_NAMES[0]} is missing, and so is {_WEIGHT_NAMES[1]}"
            )
        begun = next((files for files in choices if any(map(Path.exists, files))), choices[0])
        return list(map(require_file, begun))

    def tensors(self) -> "dict[str, Pieces]":
        from lockstep.engine.checkpoint.pickles import load_pickle, tensors_in
        from lockstep.engine.checkpoint.tensors import Pieces

        tensors: dict[str, Pieces] = {}
        for path in self.weight_files():
            if path.suffix == ".safetensors":
                with _open(path) as file:
                    names = file.keys()
                tensors |= {name: Pieces(path, partial(_map_one, path, name)) for name in names}
            else:
                mapped = tensors_in(load_pickle(path))
                tensors |= {name: Pieces(path, [tensor].copy) for name, tensor in mapped.items()}
        return tensors

    def _files_called(self, name: str) -> list[Path]:
        index = self.folder / f"{name}.index.json"
        if (whole := self.folder / name).exists() or whole.is_symlink():
            return [whole]
        if not index.exists():
            return []
        if not isinstance(files := read_json(index).get("weight_map"), dict):
            raise StartupError(f"{index} has no weight_map")
        return [self.folder / each for each in sorted(set(map(str, files.values())))]


def _map_one(path: Path, name: str) -> "list[Tensor]":
    """The file stays mapped only while the result lives."""
    with _open(path) as file:
        return [file.get_tensor(name)]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged: {error}") from error

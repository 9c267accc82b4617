"""Hugging Face's layout: config.json, and safetensors or `.bin` files, sharded or not."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from lockstep.engine.checkpoint.format import Format, parse
from lockstep.engine.checkpoint.locate import tokenizer_folder
from lockstep.engine.checkpoint.quantisation import Quantisation, read_quantisation
from lockstep.engine.checkpoint.weight_names import weight_entries, weight_paths
from lockstep.engine.errors import StartupError
from lockstep.engine.families.family import Family
from lockstep.engine.families.registry import family_for
from lockstep.engine.files import read_json, require_file

if TYPE_CHECKING:
    from torch import Tensor

    from lockstep.engine.checkpoint.tensors import Pieces


class HuggingFace(Format):
    name = "Hugging Face"

    def family(self, tokenizer: str | None) -> Family:
        config = read_json(path := self.folder / "config.json")
        family = family_for(config.get("model_type"), path)
        folders = [self.folder] if tokenizer is None else [self.folder, tokenizer_folder(tokenizer)]
        return parse(family.version(config, folders), config, path)

    def quantisation(self) -> Quantisation | None:
        return read_quantisation(self.folder)

    def weight_files(self) -> list[Path]:
        if not (paths := weight_paths(self.folder)):
            raise StartupError(
                f"{self.folder / weight_entries(self.folder)[0]} is missing, and there are no "
                "weights under another name that transformers reads"
            )
        return list(map(require_file, paths))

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


def _map_one(path: Path, name: str) -> "list[Tensor]":
    """The file stays mapped only while the result lives."""
    with _open(path) as file:
        return [file.get_tensor(name)]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged: {error}") from error

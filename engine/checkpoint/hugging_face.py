"""Hugging Face's layout: config.json, and safetensors or `.bin` files, sharded or not."""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from lockstep.engine.checkpoint.config_json import (
    Overrides,
    is_wrapper,
    read_decoder_config,
    require_effect,
)
from lockstep.engine.checkpoint.format import Format, parse
from lockstep.engine.checkpoint.locate import tokenizer_folder
from lockstep.engine.checkpoint.pooling import dense_folders
from lockstep.engine.checkpoint.quantisation import Quantisation, read_quantisation
from lockstep.engine.checkpoint.weight_names import weight_entries, weight_paths
from lockstep.engine.errors import StartupError
from lockstep.engine.families.family import Family
from lockstep.engine.families.registry import family_for
from lockstep.engine.files import read_json, require_file

if TYPE_CHECKING:
    from torch import Tensor

    from lockstep.engine.checkpoint.tensors import Pieces


# A multimodal checkpoint's other parts.
_TOWERS = re.compile(
    r"(model\.)?(vision_(tower|model)|visual|audio_tower|connector|(multi_modal|mm)_projector"
    r"|embed_(vision|audio))\."
)


@dataclass(frozen=True)
class HuggingFace(Format):
    name = "Hugging Face"

    overrides: Overrides = field(default_factory=dict)

    def settings(self) -> dict[str, Any]:
        return read_decoder_config(self.folder / "config.json", self.overrides)

    def family(self, tokenizer: str | None) -> Family:
        config, path = self.settings(), self.folder / "config.json"
        family = family_for(config.get("model_type"), path)
        folders = [self.folder] if tokenizer is None else [self.folder, tokenizer_folder(tokenizer)]
        parsed = parse(family.version(config, folders), config, path)
        require_effect(self.overrides, path, parsed)
        return parsed

    def quantisation(self) -> Quantisation | None:
        return read_quantisation(self.folder, self.settings())

    def weight_files(self) -> list[Path]:
        folders = self.folder, *dense_folders(self.folder)
        return [path for folder in folders for path in _weight_files(folder)]

    def tensors(self) -> "dict[str, Pieces]":
        tensors = self._all_tensors()
        if is_wrapper(read_json(self.folder / "config.json")):
            return {name: pieces for name, pieces in tensors.items() if not is_of_tower(name)}
        return tensors

    def tower_tensors(self) -> "dict[str, Pieces]":
        return {name: it for name, it in self._all_tensors().items() if is_of_tower(name)}

    def _all_tensors(self) -> "dict[str, Pieces]":
        """Those of a sentence-transformers module are named after its folder."""
        prefixes = {folder: f"{folder.name}." for folder in dense_folders(self.folder)}
        return {
            prefixes.get(path.parent, "") + name: pieces
            for path in self.weight_files()
            for name, pieces in tensors_of_file(path).items()
        }


def tensors_of_file(path: Path) -> "dict[str, Pieces]":
    from lockstep.engine.checkpoint.pickles import load_pickle, tensors_in
    from lockstep.engine.checkpoint.tensors import Pieces

    if path.suffix != ".safetensors":
        return {name: Pieces(path, [it].copy) for name, it in tensors_in(load_pickle(path)).items()}
    with _open(path) as file:
        return {name: Pieces(path, partial(_map_one, path, name)) for name in file.keys()}  # noqa: SIM118


def is_of_tower(name: str) -> bool:
    return bool(_TOWERS.match(name))


def _weight_files(folder: Path) -> list[Path]:
    if not (paths := weight_paths(folder)):
        raise StartupError(
            f"{folder / weight_entries(folder)[0]} is missing, and there are no "
            "weights under another name that transformers reads"
        )
    return list(map(require_file, paths))


def _map_one(path: Path, name: str) -> "list[Tensor]":
    """The file stays mapped only while the result lives."""
    with _open(path) as file:
        return [file.get_tensor(name)]


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise StartupError(f"{path} is truncated or damaged: {error}") from error

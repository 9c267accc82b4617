"""Yuan2.0's Megatron layout: a file for each tensor-parallel rank of each pipeline stage."""

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.engine.checkpoint.format import Format, parse
from lockstep.engine.errors import StartupError
from lockstep.engine.families.family import Family
from lockstep.engine.families.yuan import MegatronYuan
from lockstep.engine.files import require_file

if TYPE_CHECKING:
    from torch import Tensor

    from lockstep.engine.checkpoint.tensors import Pieces

TRACKER = "latest_checkpointed_iteration.txt"
_FILE = "model_optim_rng.pt"
_RANK = re.compile(r"mp_rank_(\d\d)(?:_(\d{3}))?")
_LAYER = re.compile(r"^layers\.(\d+)")
_CUT_BY_ROWS = ("word_embeddings.weight", "get_query_key.weight", "get_value.weight")
_CUT_BY_COLUMNS = ("dense.weight", "dense_4h_to_h.weight")


class Megatron(Format):
    name = "Megatron"

    @property
    def tokenizer_folders(self) -> list[Path]:
        return (
            [self.folder] if (self.folder / TRACKER).exists() else [self.folder, self.folder.parent]
        )

    def family(self, tokenizer: str | None) -> Family:
        return parse(MegatronYuan, self._arguments, self._first_file)

    def weight_files(self) -> list[Path]:
        return [path for stage in self._stages() for path in stage]

    def tensors(self) -> "dict[str, Pieces]":
        from lockstep.engine.checkpoint.tensors import Pieces

        tensors, first_layer = {}, 0
        for stage in self._stages():
            ranks = {path: _flatten(path) for path in stage}
            for name in ranks[stage[0]]:
                if lacking := [path for path, rank in ranks.items() if name not in rank]:
                    raise StartupError(f"{lacking[0]} lacks the tensor {name}")
                pieces = _in_order(name, [rank[name] for rank in ranks.values()])
                axis = int(name.endswith(_CUT_BY_COLUMNS))
                tensors[_renumbered(name, first_layer)] = Pieces(self._iteration, pieces.copy, axis)
            # Each stage numbers its layers from 0, and stages differ in length.
            first_layer += len({layer[1] for layer in map(_LAYER.match, ranks[stage[0]]) if layer})
        if first_layer < (layers := self._arguments["num_layers"]):
            raise StartupError(
                f"{self._iteration} holds {first_layer} of {layers} layers: a last stage is missing"
            )
        return tensors

    @cached_property
    def _iteration(self) -> Path:
        if not (tracker := self.folder / TRACKER).exists():
            return self.folder
        latest = tracker.read_text("utf-8-sig", "replace").strip().lower()
        if latest != "release" and not latest.isdecimal():
            raise StartupError(f"{tracker} holds neither a number nor 'release'")
        return self.folder / (latest if latest == "release" else f"iter_{int(latest):07}")

    @cached_property
    def _first_file(self) -> Path:
        staged = any(self._iteration.glob("mp_rank_??_???"))
        return require_file(
            self._iteration / ("mp_rank_00_000" if staged else "mp_rank_00") / _FILE
        )

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        from lockstep.engine.checkpoint.pickles import load_pickle

        arguments = getattr(
            load_pickle(self._first_file, with_stand_ins=True).get("args"), "state", None
        )
        if not isinstance(arguments, dict):
            raise StartupError(f"{self._first_file} holds no training arguments")
        return arguments

    def _stages(self) -> list[list[Path]]:
        """The folders decide the split: a tool that re-splits may leave the old arguments."""
        names = [name for path in self._iteration.iterdir() if (name := _RANK.fullmatch(path.name))]
        ranks = 1 + max(int(name[1]) for name in names)
        stages = [f"_{n:03}" for n in range(1 + max(int(name[2] or 0) for name in names))]
        return [
            [
                require_file(self._iteration / f"mp_rank_{rank:02}{stage}" / _FILE)
                for rank in range(ranks)
            ]
            for stage in (stages if self._first_file.parent.name == "mp_rank_00_000" else [""])
        ]


def _flatten(path: Path) -> "dict[str, Tensor]":
    from lockstep.engine.checkpoint.pickles import load_pickle, tensors_in

    try:
        model = load_pickle(path, with_stand_ins=True)["model"]["language_model"]
        tensors = tensors_in(model["encoder"])
        if "embedding" in model:  # only the first stage has it; the last one's copy is not needed
            tensors["word_embeddings.weight"] = model["embedding"]["word_embeddings"][
                "weight"
            ].detach()
    except (KeyError, TypeError) as error:
        raise StartupError(
            f"{path} is not laid out as Yuan2.0's checkpoints are: {error}"
        ) from error
    return tensors


def _in_order(name: str, pieces: "list[Tensor]") -> "list[Tensor]":
    if name.endswith("dense_h_to_4h.weight"):  # each rank holds its part of both halves
        return [piece.chunk(2)[half] for half in (0, 1) for piece in pieces]
    return pieces if name.endswith(_CUT_BY_ROWS + _CUT_BY_COLUMNS) else pieces[:1]


def _renumbered(name: str, first_layer: int) -> str:
    return _LAYER.sub(lambda layer: f"layers.{first_layer + int(layer[1])}", name)

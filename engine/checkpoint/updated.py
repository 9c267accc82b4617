"""New weights for a running model: a snapshot of weight files, with no config of its own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import torch
from safetensors.torch import save_file

from lockstep.engine.checkpoint.config_json import Overrides
from lockstep.engine.checkpoint.format import Format
from lockstep.engine.checkpoint.hugging_face import HuggingFace, is_of_tower, tensors_of_file
from lockstep.engine.checkpoint.locate import locate
from lockstep.engine.checkpoint.metadata import Checkpoint, detect_format
from lockstep.engine.checkpoint.tensors import Pieces
from lockstep.engine.checkpoint.views import viewed
from lockstep.engine.errors import StartupError

# What a trainer does not send is carried over, under the names that the spec has.
_KEPT_DECODER, _KEPT_TOWER = "kept/decoder/", "kept/tower/"
_FILE_BYTES = 2**30

OVERWRITTEN = "the files that the model started from have changed since: send or load all weights"


@dataclass(frozen=True)
class UpdatedWeights(Format):
    name = "a snapshot"

    def family(self, tokenizer: str | None) -> NoReturn:
        raise TypeError("a snapshot has only weights")

    def weight_files(self) -> list[Path]:
        return sorted(self.folder.iterdir())

    def tensors(self) -> dict[str, Pieces]:
        return self._part(_KEPT_DECODER, is_tower=False)

    def tower_tensors(self) -> dict[str, Pieces]:
        return self._part(_KEPT_TOWER, is_tower=True)

    def _part(self, prefix: str, is_tower: bool) -> dict[str, Pieces]:
        tensors = {}
        for path in self.weight_files():
            for name, pieces in tensors_of_file(path).items():
                if name.startswith(prefix):
                    tensors[name.removeprefix(prefix)] = replace(pieces, is_viewed=True)
                elif (
                    not name.startswith((_KEPT_DECODER, _KEPT_TOWER))
                    and is_of_tower(name) == is_tower
                ):
                    tensors[name] = pieces
        return tensors


def weight_files_at(
    model: str, running: Checkpoint, overrides: Overrides | None
) -> dict[str, Path]:
    """A checkpoint's weight files, by their names in a snapshot. Its config must be the same."""
    name, _, revision = (
        (model, "", "") if Path(model).expanduser().exists() else model.partition("@")
    )
    folder = locate(name, revision or None)
    has_config = (folder / "config.json").exists()
    format = detect_format(folder, overrides if has_config else None)
    if not isinstance(format, HuggingFace):
        raise StartupError(f"{model} is in {format.name}'s format: save it as transformers does")
    if has_config:
        ours, theirs = running.family, format.family(str(running.tokenizer_file))
        if repr((theirs.spec(), format.quantisation())) != repr(
            (ours.spec(), running.quantisation)
        ):
            keys = (key for key, value in vars(ours).items() if getattr(theirs, key, None) != value)
            raise StartupError(
                f"{folder / 'config.json'} differs from the running model's in "
                f"{next(keys, 'its quantisation')}: another model needs a restart"
            )
    files = enumerate(format.weight_files())
    return {f"{number:05}-{path.name}": path for number, path in files}


def keep_missing_tensors(folder: Path, current: Checkpoint, is_intact: bool) -> None:
    """Completes the weights in `folder` with those of `current` that they lack."""
    spec, new, old = current.spec, UpdatedWeights(folder), current.format
    sent = viewed(new.tensors(), spec.layout).keys()
    missing = {
        _KEPT_DECODER + name: it
        for name, it in viewed(old.tensors(), spec.layout).items()
        if name not in sent
    }
    if spec.ties_embedding and spec.output_head and f"{spec.embedding.name}.weight" in sent:
        missing.pop(f"{_KEPT_DECODER}{spec.output_head.name}.weight", None)  # a stale twin
    if spec.vision:
        layout = spec.vision.tower.layout
        sent = viewed(new.tower_tensors(), layout).keys()
        missing |= {
            _KEPT_TOWER + name: it
            for name, it in viewed(old.tower_tensors(), layout).items()
            if name not in sent
        }
    if missing and not is_intact:
        raise StartupError(f"some tensors were not sent, and {OVERWRITTEN}")
    batch, batch_bytes = dict[str, torch.Tensor](), 0
    for number, (name, pieces) in enumerate(sorted(missing.items()), start=1):
        parts = pieces.map()
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, pieces.axis)
        batch[name] = whole.clone(memory_format=torch.contiguous_format)
        if (batch_bytes := batch_bytes + whole.nbytes) > _FILE_BYTES or number == len(missing):
            save_file(batch, folder / f"kept-{number:07}.safetensors")
            batch, batch_bytes = {}, 0

"""Maps PyTorch's pickled files without running anything that they name."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from lockstep.engine.errors import StartupError


class _StandIn:
    """Takes the place of a class or function that a pickle names, and only keeps its state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_pickle(path: Path, with_stand_ins: bool = False) -> dict[str, Any]:
    """Unpickle tensors, with stand-ins for a training run's arguments, enums and states."""
    try:
        names = get_unsafe_globals_in_checkpoint(path)
        if names and not with_stand_ins:
            raise StartupError(f"{path} holds more than tensors: it names {min(names)}")
        with safe_globals([(type("StandIn", (_StandIn,), {}), name) for name in names]):
            content = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError as error:
        cause = " ".join(str(error).rpartition("error:")[2].split())[:200]
        raise StartupError(f"{path} cannot be loaded safely, with weights_only: {cause}") from error
    except (RuntimeError, ValueError, OSError, EOFError) as error:
        cause = " ".join(str(error).split())[:300]
        raise StartupError(
            f"{path} is truncated, damaged, or older than PyTorch 1.6: {cause}"
        ) from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a dictionary of tensors")
    return content


def tensors_in(content: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {
        name: value.detach() for name, value in content.items() if isinstance(value, torch.Tensor)
    }

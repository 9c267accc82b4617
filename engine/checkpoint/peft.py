"""A PEFT adapter's tensors, mapped from its file, under the names that a model's spec has."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from lockstep.engine.checkpoint.hugging_face import tensors_of_file
from lockstep.engine.checkpoint.peft_config import PeftConfig, adapter_files
from lockstep.engine.checkpoint.tensors import TensorFiles, is_finite
from lockstep.engine.checkpoint.views import projections, renamed
from lockstep.engine.errors import StartupError
from lockstep.engine.families.stored import TensorLayout

_KINDS = {
    "lora_A.weight": "lora_A",
    "lora_B.weight": "lora_B",
    "lora_embedding_A": "lora_A",
    "lora_embedding_B": "lora_B",
    "lora_magnitude_vector": "lora_magnitude_vector",
    "lora_magnitude_vector.weight": "lora_magnitude_vector",
    "base_layer.weight": "base_layer",
    "weight": "base_layer",
}
_TENSOR = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _KINDS))})")
_WRAPPED = ".base_layer"  # once for each later parameter of the module that PEFT also adapts


class Factors(NamedTuple):
    """A module's change: its weights gain `scale * b @ a`."""

    name: str  # as the file has it
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    magnitudes: Tensor | None = None  # [outputs]: with DoRA, the length of each changed row


@dataclass
class Adapter:
    """An adapter's factors by module, each expert's apart."""

    config: PeftConfig
    modules: dict[str, Factors] = field(default_factory=dict)
    whole_weights: dict[str, Tensor] = field(default_factory=dict)  # PEFT saves tables beside it
    dora_scales: dict[str, Tensor] = field(default_factory=dict)  # for the present base weights

    @classmethod
    def read(cls, folder: Path, layout: TensorLayout) -> "Adapter":
        adapter, (_, path) = cls(PeftConfig.read(folder)), adapter_files(folder)
        stored = _by_module(path)
        for module, tensors in stored.items():
            if (whole := tensors.pop("base_layer", None)) is not None:
                adapter.whole_weights[_module_name(module, layout) or module] = whole
            if tensors:
                adapter._add(module, tensors, layout)
        if not adapter.modules:
            raise StartupError(f"{path} has no LoRA factors")
        present = {module.replace(_WRAPPED, "") for module in stored}
        for target in adapter.config.single_targets:
            if target not in present and not any(it.endswith(f".{target}") for it in present):
                raise StartupError(
                    f"it has no factors for {target[:200]}, which its config targets"
                )
        return adapter

    def _add(self, module: str, tensors: dict[str, Tensor], layout: TensorLayout) -> None:
        kinds = ["lora_A", "lora_B", *["lora_magnitude_vector"] * self.config.use_dora]
        if missing := [kind for kind in kinds if kind not in tensors]:
            raise StartupError(f"the tensor {module}.{missing[0]} is missing")
        if len(tensors) > len(kinds):
            raise StartupError(f"{module} has a lora_magnitude_vector, but use_dora is false")
        a, b, *magnitudes = map(tensors.__getitem__, kinds)
        parameter = self._parameter_of(module)
        rank, scale = (
            self.config.rank_of(parameter or module),
            self.config.scale_of(parameter or module),
        )
        is_stack = parameter is not None and not parameter.endswith(".weight")
        is_whole = a.dim() == b.dim() == 2 and len(a) == b.shape[1] > 0
        if not is_whole or (len(a) % rank if is_stack else len(a) != rank):
            raise StartupError(
                f"{module} has factors of shapes {tuple(a.shape)} and {tuple(b.shape)}, "
                f"but the config gives it rank {rank}"
            )
        if parameter and is_stack:
            self._add_experts(parameter, Factors(module, a, b, scale), rank, layout)
        elif name := _module_name(module.replace(_WRAPPED, ""), layout):
            self.modules[name] = Factors(module, a, b, scale, *magnitudes)

    def _parameter_of(self, module: str) -> str | None:
        """Which of `target_parameters` it stands for. The last in the module is outermost."""
        bare, targets = module.replace(_WRAPPED, ""), self.config.target_parameters or []
        names = ((f"{bare}.{target.rpartition('.')[2]}", target) for target in targets)
        own = list({name for name, target in names if f".{name}".endswith(f".{target}")})
        # A bare `down_proj` may be a parameter of the experts, but not of their router.
        own = [name for name in own if bare.endswith("experts") or name.endswith(".weight")]
        own.sort(key=lambda name: not name.endswith("down_proj"))
        return next(iter(own[module.count(_WRAPPED) :]), None)

    def _add_experts(self, parameter: str, stack: Factors, rank: int, layout: TensorLayout) -> None:
        if not (name := renamed(parameter, layout)):
            return
        a, b = stack.a.unflatten(0, (-1, rank)), stack.b.unflatten(1, (rank, -1)).permute(2, 0, 1)
        if self.config.reads_stacks_as_stored and not re.search(layout.transposed or "$^", name):
            a, b = b.mT, a.mT
        module, _, projection = name.removesuffix("_proj").rpartition(".")
        for part, rows in projections(projection, b.shape[1], layout.interleaves_gates).items():
            for expert in range(len(a)):
                own = stack._replace(a=a[expert], b=b[expert, rows])
                self.modules[f"{module}.{expert}.{part}_proj"] = own


def _by_module(path: Path) -> dict[str, dict[str, Tensor]]:
    stored = tensors_of_file(path)
    files, modules = TensorFiles(path.parent, stored), defaultdict[str, dict[str, Tensor]](dict)
    for name in stored:
        if not (parsed := _TENSOR.fullmatch(name)):
            raise StartupError(f"{name[:200]} is no LoRA factor: merge this adapter into its base")
        if not is_finite(tensor := files.whole(name)):
            raise StartupError(f"{name[:200]} holds a NaN or an infinity")
        modules[parsed[1]][_KINDS[parsed[2]]] = tensor
    return modules


def _module_name(module: str, layout: TensorLayout) -> str | None:
    """None if the model has it, and never runs it."""
    name = renamed(f"{module}.weight", layout)
    return name and name.removesuffix(".weight")

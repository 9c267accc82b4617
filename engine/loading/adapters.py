"""Reads an adapter for one model, checks it against the weights, and finds DoRA's scales."""

from pathlib import Path

import torch
from torch import Tensor

from lockstep.engine.checkpoint.hugging_face import is_of_tower
from lockstep.engine.checkpoint.peft import Adapter, Factors
from lockstep.engine.errors import StartupError
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Stored
from lockstep.engine.loading.lora import AdapterSlots
from lockstep.engine.loading.reader import Reader
from lockstep.kernels.cpu.kernels import CpuKernels
from lockstep.kernels.quantised import Quantised

_WEIGHTS_AT_ONCE = 2**22


def read_adapter(
    folder: Path, spec: ModelSpec, slots: AdapterSlots, base: Reader, is_new: bool
) -> Adapter:
    adapter = Adapter.read(folder, spec.layout)
    for module in list(filter(is_of_tower, adapter.modules)):
        if adapter.modules.pop(module).b.any() and spec.vision:
            raise StartupError(
                f"it adapts the vision tower, at {module}: merge it into its base model, "
                "or serve text alone with --language-model-only"
            )
    slots.check(adapter)
    for module, saved in adapter.whole_weights.items() if is_new else ():
        is_table = module in _tables(spec) and tuple(saved.shape) == _table_shape(spec)
        if not (
            is_table
            and _stored(module, _table_shape(spec), spec, base).to(saved.dtype).equal(saved)
        ):
            raise StartupError(
                f"it replaces the weights of {module[:200]}, as modules_to_save does: "
                "merge it into its base model"
            )
    adapter.whole_weights.clear()
    find_dora_scales(adapter, spec, base)
    return adapter


def find_dora_scales(adapter: Adapter, spec: ModelSpec, base: Reader) -> None:
    """What brings each changed row to its magnitude. They depend on the base weights."""
    kernels = CpuKernels(1) if adapter.config.use_dora else None
    for module, factors in adapter.modules.items():
        if kernels and factors.magnitudes is not None:
            if module == spec.embedding.name:  # its outputs are its columns
                weights = _stored(module, _table_shape(spec), spec, base).T
            else:
                weights = _stored(module, (len(factors.b), factors.a.shape[1]), spec, base)
            lengths = _row_lengths(weights, factors, kernels).clamp(min=1e-30)
            adapter.dora_scales[module] = factors.magnitudes.float().flatten() / lengths


def _row_lengths(weights: Tensor, factors: Factors, kernels: CpuKernels) -> Tensor:
    """Of the changed weights. Our own matmuls sum them, so every rank finds the same bits."""
    a = kernels.pack([factors.a.float().T.contiguous()])
    ones, sums = kernels.pack([torch.ones(1, weights.shape[1])]), torch.empty(len(weights), 1)
    height = max(1, _WEIGHTS_AT_ONCE // weights.shape[1])
    for rows, b, out in zip(*(it.split(height) for it in (weights, factors.b, sums)), strict=True):
        changed = torch.empty(rows.shape).copy_(rows)
        kernels.add_linear(torch.empty(b.shape).copy_(b).mul_(factors.scale), a, changed)
        kernels.linear(changed.square_(), ones, out)
    return sums[:, 0].sqrt()


def _stored(module: str, shape: tuple[int, int], spec: ModelSpec, base: Reader) -> Tensor:
    is_tied = module in _tables(spec) and not base.finds(Stored(module))
    weights = base.matrix(spec.embedding if is_tied else Stored(module), shape)
    return weights.widened() if isinstance(weights, Quantised) else weights


def _tables(spec: ModelSpec) -> list[str]:
    return [each.name for each in (spec.embedding, spec.output_head) if each]


def _table_shape(spec: ModelSpec) -> tuple[int, int]:
    return spec.vocabulary_size, spec.hidden_size

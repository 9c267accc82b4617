"""Loads one rank's shard of a model, and of whatever drafts for it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.engine.checkpoint.draft import DraftSource
from lockstep.engine.checkpoint.format import Format
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.checkpoint.random_tensors import RandomTensors
from lockstep.engine.checkpoint.tensors import TensorFiles, TensorSource
from lockstep.engine.checkpoint.updated import UpdatedWeights
from lockstep.engine.checkpoint.views import viewed
from lockstep.engine.checkpoint.vision import TEXT_ONLY
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.choice import NARROW_TYPES, activation_type, choose_kernels
from lockstep.engine.devices.device import Device, Gpu
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.shard import WHOLE, Shard, Stage
from lockstep.engine.errors import StartupError
from lockstep.engine.families.blocks.feed_forward import MoESpec
from lockstep.engine.families.spec import EagleSpec, ModelSpec, MTPSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.loading.lora import AdapterSlots
from lockstep.engine.loading.precision import AT_LOAD, Precision
from lockstep.engine.loading.reader import Reader, refuse_leftovers
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.draft_heads import EagleHead, MTPHead
from lockstep.engine.model.vision_tower import VisionTower
from lockstep.engine.worker.memory import require_fit_on_gpu
from lockstep.kernels.interface import Kernels
from lockstep.kernels.layout import BLOCK_TOKENS
from lockstep.kernels.reference import ReferenceKernels


def load_model(
    config: EngineConfig,
    checkpoint: Checkpoint,
    shard: Shard,
    device: Device,
    context: int,
    head: ModelSpec | None,
) -> Decoder:
    spec, precision = checkpoint.spec, _precision(config, checkpoint)
    if isinstance(device, Gpu):
        require_fit_on_gpu(config, spec, device.memory(), precision)
    kernels = choose_kernels(config, device, _stored_type(config, checkpoint, device))
    decoder = Decoder(spec, model_loader(config, checkpoint, kernels, shard, context), head)
    device.release_unused_memory()
    return decoder


def model_loader(
    config: EngineConfig, checkpoint: Checkpoint, kernels: Kernels, shard: Shard, context: int
) -> WeightLoader:
    spec, precision = checkpoint.spec, _precision(config, checkpoint)
    source = _tensors(config, checkpoint.format, spec, kernels.device)
    loader = _loader(config, source, precision, kernels, shard, spec, context)
    count, rank = adapter_room(config, spec)
    return replace(loader, slots=AdapterSlots.empty(kernels, count, rank)) if count else loader


def stored_weights(config: EngineConfig, checkpoint: Checkpoint) -> Reader:
    """Reads the model's matrices as its files have them, on the host."""
    cpu, precision = torch.device("cpu"), Precision.of("auto", checkpoint.quantisation)
    return Reader(_tensors(config, checkpoint.format, checkpoint.spec, cpu), precision, None)


def adapter_room(config: EngineConfig, spec: ModelSpec) -> tuple[int, int]:
    """The number of slots, and their rank. Experts each take room, so they get less by default."""
    count, rank = (2, 16) if any(isinstance(it, MoESpec) for it in spec.blocks) else (8, 64)
    return (
        (config.max_loras or count, config.max_lora_rank or rank) if config.enable_lora else (0, 0)
    )


def agree_on_weights(channel: Channel, model: Decoder, draft: Decoder | None) -> None:
    """Ranks may hold different tensors, so together they find what none has, and what any has."""
    own = model.leftovers, draft and draft.leftovers, model.slots.shapes if model.slots else {}
    of_model, of_draft, shapes = zip(*channel.all_gather_object(own), strict=True)
    refuse_leftovers(of_model)
    refuse_leftovers(of_draft)
    for each in shapes if model.slots else ():
        own[2].update(each)


def load_draft(
    config: EngineConfig, draft: DraftSource, model: Decoder, device: Device, context: int
) -> Decoder:
    loader = draft_loader(config, draft, model, context)
    match draft.spec:
        case MTPSpec():
            decoder: Decoder = MTPHead(draft.spec, loader, model)
        case EagleSpec():
            decoder = EagleHead(draft.spec, loader, model)
        case _:
            decoder = Decoder(draft.spec, loader)
    device.release_unused_memory()
    return decoder


def draft_loader(
    config: EngineConfig, draft: DraftSource, model: Decoder, context: int
) -> WeightLoader:
    spec, published = draft.spec, draft.quantisation
    asked = config.quantization if config.quantization in AT_LOAD else "auto"
    precision = Precision.of("auto" if published else asked, published, config.has_cpp_kernels)
    source = _tensors(config, draft.format, spec, model.kernels.device)
    if isinstance(spec, MTPSpec) and isinstance(source, TensorFiles) and not source.unread:
        raise StartupError("--mtp: the weights have no multi-token-prediction layers")
    shard = replace(model.shard, stage=Stage()) if draft.is_head else WHOLE
    return _loader(config, source, precision, model.kernels, shard, spec, context)


def load_tower(
    config: EngineConfig, checkpoint: Checkpoint, kernels: Kernels, device: Device
) -> VisionTower | None:
    if not (vision := checkpoint.spec.vision):
        return None
    try:
        loader = tower_loader(config, checkpoint, vision.tower, kernels)
        return VisionTower(vision, loader, device, config.step_tokens)
    except StartupError as error:
        raise StartupError(f"the vision tower: {error}; {TEXT_ONLY}") from error


def tower_loader(
    config: EngineConfig, checkpoint: Checkpoint, tower: ModelSpec, kernels: Kernels
) -> WeightLoader:
    """A tower is never quantised at load."""
    source: TensorSource = RandomTensors(kernels.device)
    if _reads_files(config, format := checkpoint.format):
        source = TensorFiles(format.folder, viewed(format.tower_tensors(), tower.layout))
    precision = Precision.of("auto", checkpoint.quantisation)
    return _loader(config, source, precision, kernels, WHOLE, tower, tower.context_length)


def check_weights(
    config: EngineConfig, checkpoint: Checkpoint, model: Decoder, device: Device
) -> set[str]:
    """Reads and checks all that this rank would load, keeps none, and gives its leftovers."""
    plain = config.model_copy(update={"quantization": "auto", "enable_lora": False})
    read = Decoder(
        model.spec, model_loader(plain, checkpoint, _DryRun(), model.shard, BLOCK_TOKENS)
    )
    if model.shard.rank == 0 and model.shard.stage.is_last:
        load_tower(plain, checkpoint, _DryRun(), Device())
    working_type = activation_type(config, device, _stored_type(config, checkpoint, device))
    if working_type != (running := model.kernels.activation_type):
        raise StartupError(f"these weights would run in {working_type}, not {running}: set --dtype")
    return read.leftovers


class _DryRun(ReferenceKernels):
    def _arrange(self, parts: Sequence[Tensor], gated: bool) -> Tensor:
        return torch.empty(0)


def _precision(config: EngineConfig, checkpoint: Checkpoint) -> Precision:
    return Precision.of(config.quantization, checkpoint.quantisation, config.has_cpp_kernels)


def _stored_type(config: EngineConfig, checkpoint: Checkpoint, device: Device) -> torch.dtype:
    source = _tensors(config, checkpoint.format, checkpoint.spec, device.torch)
    return source.stored_type(f"{checkpoint.spec.embedding.name}.weight")


def _reads_files(config: EngineConfig, format: Format) -> bool:
    return config.load_format != "dummy" or isinstance(format, UpdatedWeights)


def _tensors(
    config: EngineConfig, format: Format, spec: ModelSpec, device: torch.device
) -> TensorSource:
    if not _reads_files(config, format):
        return RandomTensors(device)
    return TensorFiles(format.folder, viewed(format.tensors(), spec.layout))


def _loader(
    config: EngineConfig,
    source: TensorSource,
    precision: Precision,
    kernels: Kernels,
    shard: Shard,
    spec: ModelSpec,
    context: int,
) -> WeightLoader:
    # Widening is exact and happens in registers, so float32 leaves weights as they are stored.
    reader = Reader(source, precision, NARROW_TYPES.get(config.dtype))
    return WeightLoader(reader, kernels, shard, spec.hidden_size, context)

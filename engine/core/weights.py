"""Loads one rank's shard of a model, and of whatever drafts for it."""

import torch

from lockstep.engine.checkpoint.draft import DraftSource
from lockstep.engine.checkpoint.format import Format
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.checkpoint.random_tensors import RandomTensors
from lockstep.engine.checkpoint.tensors import TensorFiles, TensorSource
from lockstep.engine.checkpoint.views import viewed
from lockstep.engine.checkpoint.vision import TEXT_ONLY
from lockstep.engine.config import EngineConfig
from lockstep.engine.devices.choice import NARROW_TYPES, choose_kernels
from lockstep.engine.devices.device import Device, Gpu
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.shard import WHOLE, Shard
from lockstep.engine.errors import StartupError
from lockstep.engine.families.spec import EagleSpec, ModelSpec, MTPSpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.loading.precision import AT_LOAD, Precision
from lockstep.engine.loading.reader import Reader
from lockstep.engine.model.decoder import Decoder
from lockstep.engine.model.draft_heads import EagleHead, MTPHead
from lockstep.engine.model.vision_tower import VisionTower
from lockstep.engine.worker.memory import require_fit_on_gpu
from lockstep.kernels.interface import Kernels


def load_model(
    config: EngineConfig,
    checkpoint: Checkpoint,
    channel: Channel,
    device: Device,
    context: int,
    has_head: bool,
) -> Decoder:
    spec, precision = checkpoint.spec, Precision.of(config.quantization, checkpoint.quantisation)
    if isinstance(device, Gpu):
        require_fit_on_gpu(config, spec, device.memory(), precision)
    source = _tensors(config, checkpoint.format, spec, device)
    kernels = choose_kernels(config, device, source.stored_type(f"{spec.embedding.name}.weight"))
    # A draft head has the model's shard, and may have matrices that cannot be cut by their inputs.
    shard = precision.shard(spec, channel.rank, channel.size, config.exact or has_head)
    decoder = Decoder(spec, _loader(config, source, precision, kernels, shard, spec, context))
    if isinstance(device, Gpu):
        torch.cuda.empty_cache()  # what loading used on the way
    return decoder


def load_draft(
    config: EngineConfig, draft: DraftSource, model: Decoder, device: Device, context: int
) -> Decoder:
    spec, published = draft.spec, draft.quantisation
    asked = config.quantization if config.quantization in AT_LOAD else "auto"
    precision = Precision.of("auto" if published else asked, published)
    source = _tensors(config, draft.format, spec, device)
    if isinstance(spec, MTPSpec) and isinstance(source, TensorFiles) and not source.unread:
        raise StartupError("--mtp: the weights have no multi-token-prediction layers")
    shard = model.shard if draft.is_head else WHOLE
    loader = _loader(config, source, precision, model.kernels, shard, spec, context)
    match spec:
        case MTPSpec():
            decoder: Decoder = MTPHead(spec, loader, model)
        case EagleSpec():
            decoder = EagleHead(spec, loader, model)
        case _:
            decoder = Decoder(spec, loader)
    if isinstance(device, Gpu):
        torch.cuda.empty_cache()
    return decoder


def load_tower(
    config: EngineConfig, checkpoint: Checkpoint, kernels: Kernels, device: Device
) -> VisionTower | None:
    """It is never quantised at load."""
    if not (vision := checkpoint.spec.vision):
        return None
    tower, format = vision.tower, checkpoint.format
    source: TensorSource = RandomTensors(device.torch)
    if config.load_format != "dummy":
        source = TensorFiles(format.folder, viewed(format.tower_tensors(), tower.layout))
    precision = Precision.of("auto", checkpoint.quantisation)
    loader = _loader(config, source, precision, kernels, WHOLE, tower, tower.context_length)
    try:
        return VisionTower(vision, loader, device, config.step_tokens)
    except StartupError as error:
        raise StartupError(f"the vision tower: {error}; {TEXT_ONLY}") from error


def _tensors(config: EngineConfig, format: Format, spec: ModelSpec, device: Device) -> TensorSource:
    if config.load_format == "dummy":
        return RandomTensors(device.torch)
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
    reader = Reader(source, precision, NARROW_TYPES.get(config.dtype), kernels.device)
    return WeightLoader(reader, kernels, shard, spec.hidden_size, context)

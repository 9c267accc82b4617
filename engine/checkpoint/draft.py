"""Finds what drafts for a model, and checks that the two go together, from their configs alone."""

from typing import NamedTuple

from lockstep.engine.checkpoint.format import Format, parse
from lockstep.engine.checkpoint.hugging_face import HuggingFace
from lockstep.engine.checkpoint.locate import locate, with_weights
from lockstep.engine.checkpoint.metadata import Checkpoint, ModelOptions
from lockstep.engine.checkpoint.quantisation import Quantisation
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError
from lockstep.engine.families.eagle import Eagle3
from lockstep.engine.families.spec import EagleSpec, ModelSpec, MTPSpec
from lockstep.engine.files import read_optional_json
from lockstep.engine.kv_cache.spec import STATE


class DraftSource(NamedTuple):
    """What drafts, and the files that hold it."""

    spec: ModelSpec
    format: Format
    quantisation: Quantisation | None

    @property
    def is_head(self) -> bool:
        return isinstance(self.spec, MTPSpec | EagleSpec)


def with_speculation_settled(config: EngineConfig, model: Checkpoint) -> EngineConfig:
    """`config` with those of its default drafts that this model seems able to have."""
    if _obstacle_to_speculation(model.spec):
        return config.model_copy(update={"prompt_lookup": False, "mtp": bool(config.mtp)})
    if config.mtp is not None:
        return config

    from lockstep.engine.checkpoint.tensors import TensorFiles  # these need PyTorch
    from lockstep.engine.checkpoint.views import viewed

    # An adapter or a trainer changes the model, and leaves the head as it was.
    # A head also needs the ranks to gather, which `--no-exact` is given to avoid.
    is_wanted = config.exact and not (config.draft_model or config.changes_at_run_time)
    head = model.family.mtp_spec() if is_wanted and config.load_format != "dummy" else None
    is_stored = (
        head and TensorFiles(model.folder, viewed(model.format.tensors(), head.layout)).unread
    )
    return config.model_copy(update={"mtp": bool(is_stored)})


def _obstacle_to_speculation(spec: ModelSpec) -> str | None:
    if spec.pooling:
        return "it writes no text"
    if not all(group.can_roll_back for group in spec.cache_groups()):
        return "its recurrent state would keep the rejected tokens"
    return None


def open_draft(
    config: EngineConfig, model: Checkpoint, weights: bool = False, cache: str | None = None
) -> DraftSource | None:
    """The draft model or head, if there is one, once it is known that `model` can speculate."""
    if config.has_drafter and (obstacle := _obstacle_to_speculation(model.spec)):
        raise StartupError(f"this model cannot speculate: {obstacle}")
    if config.mtp:
        if config.draft_model:
            raise StartupError("give either --mtp or --draft-model")
        if (spec := model.family.mtp_spec()) is None:
            raise StartupError(
                "--mtp: this model has no multi-token-prediction layers that can be run"
            )
        return DraftSource(spec, model.format, model.quantisation)
    if config.draft_model is None:
        return None
    try:
        return _open_draft_model(config.draft_model, config.tokenizer, model, weights, cache)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from error


def _open_draft_model(
    name: str, tokenizer: str | None, model: Checkpoint, weights: bool, cache: str | None
) -> DraftSource:
    folder = locate(name, weights=False, cache=cache)
    if Eagle3.describes(settings := read_optional_json(path := folder / "config.json")):
        try:
            spec: ModelSpec = parse(Eagle3, settings, path).head_for(model.spec)
        except ValueError as error:
            raise StartupError(f"{path}: {error}") from error
        format: Format = HuggingFace(with_weights(name, folder, cache) if weights else folder)
        return DraftSource(spec, format, format.quantisation())
    options = ModelOptions(runner="generate", language_model_only=True)
    draft = Checkpoint.fetch(name, None, tokenizer, weights=weights, cache=cache, options=options)
    if not all(group.can_roll_back and group.pool != STATE for group in draft.spec.cache_groups()):
        raise StartupError(
            "it cannot speculate: its recurrent state would keep the rejected tokens"
        )
    _require_same_tokens(model, draft)
    return DraftSource(draft.spec, draft.format, draft.quantisation)


def _require_same_tokens(model: Checkpoint, draft: Checkpoint) -> None:
    """Control tokens may be spelled differently, as in a base model and one tuned from it."""
    ours, theirs = model.tokenizer, draft.tokenizer
    count = min(ours.token_count, model.spec.vocabulary_size)
    if (known := min(theirs.token_count, draft.spec.vocabulary_size)) < count:
        raise StartupError(f"it has {known} tokens, and the model has {count}")
    for token in range(count):
        if token not in ours.control_ids and ours.bytes_of(token) != theirs.bytes_of(token):
            raise StartupError(f"its vocabulary differs from the model's at the token id {token}")

"""Checks the settings of speculative decoding against the models, and picks the proposers."""

import logging

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import StartupError
from lockstep.engine.speculation.proposers import DraftModel, PromptLookup, Proposer
from lockstep.engine.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_DEAREST_USEFUL_DRAFT = 0.5  # of a step


def open_draft(config: EngineConfig, model: Checkpoint) -> Checkpoint | None:
    """The draft model, if there is one, once it is known that `model` can speculate."""
    if config.speculates:
        _require_roll_back(model)
    if config.draft_model is None:
        return None
    try:
        weights = config.load_format != "dummy"
        draft = Checkpoint.fetch(config.draft_model, None, config.tokenizer, weights=weights)
        _require_roll_back(draft)
        _require_same_tokens(model, draft)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error}") from error
    return draft


def choose_proposers(
    config: EngineConfig, runner: ModelRunner, draft_runner: ModelRunner | None
) -> list[Proposer]:
    """The proposers, cheapest first. A step's time goes into reading its weights."""
    proposers: list[Proposer] = [PromptLookup()] if config.prompt_lookup else []
    if draft_runner:
        cost = draft_runner.decoder.weight_bytes / runner.decoder.weight_bytes
        if cost > _DEAREST_USEFUL_DRAFT:
            logger.warning(
                "The draft model is %.0f%% of a rank's weights, too large to be used much",
                100 * cost,
            )
        proposers.append(DraftModel(cost))
    return proposers


def _require_roll_back(checkpoint: Checkpoint) -> None:
    if not all(group.can_roll_back for group in checkpoint.spec.cache_groups()):
        raise StartupError(
            "this model cannot speculate: its recurrent state would keep the rejected tokens"
        )


def _require_same_tokens(model: Checkpoint, draft: Checkpoint) -> None:
    """Control tokens may be spelled differently, as in a base model and one tuned from it."""
    ours, theirs = model.tokenizer, draft.tokenizer
    count = min(ours.token_count, model.spec.vocabulary_size)
    if (known := min(theirs.token_count, draft.spec.vocabulary_size)) < count:
        raise StartupError(f"it has {known} tokens, and the model has {count}")
    for token in range(count):
        if token not in ours.control_ids and ours.bytes_of(token) != theirs.bytes_of(token):
            raise StartupError(f"its vocabulary differs from the model's at the token id {token}")

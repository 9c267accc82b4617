"""Picks the proposers."""

import logging

from lockstep.engine.config import EngineConfig
from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.speculation.proposers import DraftModel, ForcedTokens, PromptLookup, Proposer
from lockstep.engine.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_DEAREST_USEFUL_DRAFT = 0.5  # of a step


def choose_proposers(
    config: EngineConfig, runner: ModelRunner, draft_runner: ModelRunner | None, sampler: Sampler
) -> list[Proposer]:
    """The proposers, cheapest first. A step's time goes into reading its weights."""
    proposers: list[Proposer] = []
    if config.prompt_lookup:
        proposers += [ForcedTokens(sampler.new_constraint), PromptLookup()]
    if draft_runner:
        cost = draft_runner.decoder.weight_bytes / runner.decoder.weight_bytes
        if cost > _DEAREST_USEFUL_DRAFT:
            logger.warning(
                "The draft model is %.0f%% of a rank's weights, too large to be used much",
                100 * cost,
            )
        proposers.append(DraftModel(cost, is_head=draft_runner.token_lead > 0))
    return proposers

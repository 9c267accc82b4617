"""Gathers the replies of a call that is not streamed, and limits how large they may be."""

from contextlib import aclosing

from lockstep.deployments.frontend.generation import Generation
from lockstep.engine.errors import RequestError
from lockstep.engine.request import SamplingParams
from lockstep.engine.text.reply import Delta

MAX_REPLY_ENTRIES = 5_000_000  # tokens, and alternatives to them
MAX_TEXT_CHARACTERS = 2**24  # that a reply decodes or repeats, and does not generate


async def whole_replies(generation: Generation) -> list[Delta]:
    """Each reply as one delta. Refuses as soon as they are sure to be over the limit."""
    _require_within_limit(sum(_fewest_entries(each.request.params) for each in generation.replies))
    wholes, entries = [Delta() for _ in generation.replies], 0
    async with aclosing(generation.stream()) as stream:
        async for deltas in stream:
            for index, delta in deltas.items():
                wholes[index].extend(delta)
                entries += delta.tokens.entries
            _require_within_limit(entries)
    return wholes


def require_text_within_limit(characters: int, field: str) -> None:
    if characters > MAX_TEXT_CHARACTERS:
        raise RequestError(
            f"{field} would put over {MAX_TEXT_CHARACTERS} characters in the reply", field
        )


def _fewest_entries(params: SamplingParams) -> int:
    may_stop = not params.ignore_eos or params.stop or params.stop_token_ids
    tokens = params.min_tokens if may_stop else params.max_tokens or params.min_tokens
    return tokens * (1 + (params.logprobs or 0))


def _require_within_limit(entries: int) -> None:
    if entries > MAX_REPLY_ENTRIES:
        raise RequestError(
            f"the reply would hold at least {entries} tokens and alternatives, over the limit of "
            f"{MAX_REPLY_ENTRIES}: stream it, or ask for fewer choices, tokens or log-probabilities"
        )

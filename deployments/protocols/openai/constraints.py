"""The grammar that a call's structured output and tools ask for, checked before it starts."""

import asyncio
from collections.abc import Sequence
from urllib.parse import quote

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.protocols.openai.schema import GenerationBody
from lockstep.deployments.protocols.openai.tools import ToolUse
from lockstep.engine.request import SamplingParams
from lockstep.engine.text.rules import grammar_of

UNENFORCED_HEADER = "x-lockstep-unenforced"
_MAX_HEADER_CHARACTERS = 2000  # nginx takes 4 KiB for all of a response's headers


async def constrain(
    model: ServedModel, body: GenerationBody, params: SamplingParams, tools: ToolUse | None = None
) -> tuple[SamplingParams, dict[str, str]]:
    """`params` with their grammar, and the headers that the response must carry."""
    rule = None
    unenforced: Sequence[str] = ()
    if body.is_structured:
        with naming_the_field({"grammar": body.grammar_field}):
            rule = await asyncio.to_thread(body.structure.rule)
    if rule:
        params = params.model_copy(update={"grammar": grammar_of(rule.text)})
        unenforced = rule.unenforced
        await model.check_grammar(params, body.grammar_field)
    if tools:
        with naming_the_field({"grammar": "tools"}):
            grammar, unenforced = await asyncio.to_thread(tools.grammar, rule)
        shown = tools.shown_control_ids
        params = params.model_copy(update={"grammar": grammar, "shown_control_ids": shown})
        await model.check_grammar(params, "tools")
    return params, {UNENFORCED_HEADER: _listing(unenforced)} if unenforced else {}


def _listing(paths: Sequence[str]) -> str:
    """As many as fit, percent-encoded, and then a count of the rest."""
    listed: list[str] = []
    room = _MAX_HEADER_CHARACTERS - len(f", {len(paths)} more")
    for path in paths:
        entry = quote(path, safe="#/$")
        if (room := room - len(entry) - len(", ")) < 0:
            return ", ".join([*listed, f"{len(paths) - len(listed)} more"])
        listed.append(entry)
    return ", ".join(listed)

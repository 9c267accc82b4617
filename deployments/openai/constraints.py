"""The grammar that a call's structured output and tools ask for, checked before it starts."""

from lockstep.deployments.openai.schema import GenerationBody
from lockstep.deployments.openai.tools import ToolUse
from lockstep.deployments.served_model import ServedModel
from lockstep.engine.request import SamplingParams


async def constrain(
    model: ServedModel, body: GenerationBody, params: SamplingParams, tools: ToolUse | None = None
) -> tuple[SamplingParams, dict[str, str]]:
    """`params` with their grammar, and the headers that the response must carry."""
    await model.check_grammar(params, body.grammar_field)
    if tools:
        params = params.model_copy(update=tools.settings())
        await model.check_grammar(params, "tools")
    return params, {}

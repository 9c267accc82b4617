"""An agent that must call its tool, one with a typed answer, and one that streams."""

import asyncio
import json
import os
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool
from pydantic import BaseModel

MODEL, brewed = f"openai/{os.environ['MODEL']}", []


class Order(BaseModel):
    kind: Literal["green", "black"]


@function_tool
def brew(kind: Literal["green", "black"]) -> str:
    """Make tea."""
    brewed.append(kind)
    return "It is ready."


async def main():
    plain = Agent("plain", model=MODEL, model_settings=ModelSettings(temperature=0))
    streamed = Runner.run_streamed(plain, os.environ["QUESTION"])
    async for _ in streamed.stream_events():
        pass
    forced = ModelSettings(temperature=0, tool_choice="brew")
    # So small a model, left to choose, would call the tool for ever.
    waiter = plain.clone(
        tools=[brew], model_settings=forced, tool_use_behavior="stop_on_first_tool"
    )
    history = (await Runner.run(waiter, "Make me some green tea.")).to_input_list()
    order = (await Runner.run(plain.clone(output_type=Order), history)).final_output
    print(json.dumps({"text": streamed.final_output, "called": brewed[0], "typed": order.kind}))


asyncio.run(main())

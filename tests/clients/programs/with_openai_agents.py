"""An agent that must call its tool, and one with a typed answer, streamed."""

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
    waiter = plain.clone(tools=[brew], model_settings=forced, output_type=Order)
    order = (await Runner.run(waiter, "Make me some green tea.")).final_output
    print(json.dumps({"text": streamed.final_output, "called": brewed[0], "typed": order.kind}))


asyncio.run(main())

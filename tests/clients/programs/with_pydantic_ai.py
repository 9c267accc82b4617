"""The same agent through Responses, chat completions and Messages."""

import json
import os
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput


class Order(BaseModel):
    kind: Literal["green", "black"]


for provider in ("openai", "openai-chat", "anthropic"):
    # Under a later version of Anthropic's API, the client leaves the temperature out.
    greedy = {"temperature": 0, "extra_headers": {"anthropic-version": "2023-06-01"}}
    agent = Agent(f"{provider}:{os.environ['MODEL']}", model_settings=greedy)
    text = agent.run_stream_sync(os.environ["QUESTION"]).get_output()
    called = agent.run_sync("Make me some green tea.", output_type=Order).output
    typed = called
    if provider != "anthropic":  # it offers native output only to models that it knows
        typed = agent.run_sync("Make me some green tea.", output_type=NativeOutput(Order)).output
    print(json.dumps({"text": text, "called": called.kind, "typed": typed.kind}))

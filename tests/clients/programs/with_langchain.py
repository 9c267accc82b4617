"""ChatOpenAI, through chat completions and through Responses."""

import json
import os
from typing import Literal

from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Order(BaseModel):
    """Make tea."""

    kind: Literal["green", "black"]


for use_responses_api in (False, True):
    chat = ChatOpenAI(model=os.environ["MODEL"], temperature=0, use_responses_api=use_responses_api)
    text = "".join(chunk.text for chunk in chat.stream(os.environ["QUESTION"]))
    asked = chat.bind_tools([Order], tool_choice="Order").invoke("Make me some green tea.")
    typed = chat.with_structured_output(Order).invoke("Make me some green tea.")
    called = asked.tool_calls[0]["args"]["kind"]
    print(json.dumps({"text": text, "called": called, "typed": typed.kind}))

"""A signature with a typed output, through chat completions and through Responses."""

import json
import os
from typing import Literal

import dspy


class Order(dspy.Signature):
    wish: str = dspy.InputField()
    kind: Literal["green", "black"] = dspy.OutputField()


for model_type in ("chat", "responses"):
    lm = dspy.LM(f"openai/{os.environ['MODEL']}", model_type, 0.0, max_tokens=100, cache=False)
    (answer,) = lm(os.environ["QUESTION"])
    with dspy.context(lm=lm, adapter=dspy.JSONAdapter()):
        kind = dspy.Predict(Order)(wish="Make me some green tea.").kind
    print(json.dumps({"text": answer["text"] if model_type != "chat" else answer, "typed": kind}))

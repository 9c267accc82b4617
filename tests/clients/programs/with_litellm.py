"""LiteLLM's providers for vLLM, OpenAI and Anthropic."""

import json
import os

import litellm

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["green", "black"]}},
    "required": ["kind"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "brew", "parameters": SCHEMA}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}


def ask(provider, content, **fields):
    messages = [{"role": "user", "content": content}]
    model = f"{provider}/{os.environ['MODEL']}"
    return litellm.completion(model, messages, temperature=0, max_tokens=100, **fields)


for provider in ("hosted_vllm", "openai", "anthropic"):
    chunks = ask(provider, os.environ["QUESTION"], stream=True)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    asked = ask(provider, "Make me some green tea.", tools=[TOOL], tool_choice="required")
    called = json.loads(asked.choices[0].message.tool_calls[0].function.arguments)
    answer = ask(provider, "Make me some green tea.", response_format=FORMAT)
    typed = json.loads(answer.choices[0].message.content)
    print(json.dumps({"text": text, "called": called["kind"], "typed": typed["kind"]}))

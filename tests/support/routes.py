"""One way to ask every HTTP route that generates, with settings under OpenAI's names."""

import json
from typing import NamedTuple

CHAT = ["chat", "chat streamed"]
TRITON = ["generate", "generate streamed", "infer"]
CONTINUING = ["completions", "completions streamed", *TRITON, "yuan"]  # these take a bare prompt
STREAMED = [route for route in CHAT + CONTINUING if route.endswith("streamed")]

_TRITON_NAMES = {"stop": "stop_words", "seed": "random_seed"}
_YUAN_NAMES = {"max_tokens": "tokens_to_generate", "seed": "random_seed"}
_DATATYPES = {str: "BYTES", bool: "BOOL", int: "INT64", float: "FP64"}


class RefusedError(Exception):
    """Before any stream opened, and as the caller's fault."""


class Answer(NamedTuple):
    pieces: list[str]  # of the new text
    seed: int

    @property
    def text(self):
        return "".join(self.pieces)


def ask(server, route, prompt, **settings):
    """On a chat route, the prompt is the start of the assistant's answer."""
    kind, _, streamed = route.partition(" ")
    asker = {"completions": _completions, "chat": _chat, "generate": _generate}.get(kind)
    if asker:
        return asker(server, prompt, settings | {"stream": bool(streamed)})
    return {"infer": _infer, "yuan": _yuan}[kind](server, prompt, settings)


def _completions(server, prompt, settings):
    events = _send(server, "/v1/completions", {"prompt": prompt} | settings)
    return Answer([event["choices"][0]["text"] for event in events], events[0]["seed"])


def _chat(server, prompt, settings):
    messages = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": prompt}]
    body = {"messages": messages, "continue_final_message": True} | settings
    events = _send(server, "/v1/chat/completions", body)
    part = "delta" if settings["stream"] else "message"
    return Answer([event["choices"][0][part]["content"] for event in events], events[0]["seed"])


def _generate(server, prompt, settings):
    path = "/v2/models/ensemble/generate" + "_stream" * settings["stream"]
    events = _send(server, path, _triton_inputs(prompt, settings))
    return Answer([event["text_output"] for event in events], events[0]["seed"])


def _infer(server, prompt, settings):
    inputs = []
    for name, value in _triton_inputs(prompt, settings).items():
        data = value if isinstance(value, list) else [value]
        datatype = _DATATYPES[type(data[0])]
        inputs.append({"name": name, "datatype": datatype, "shape": [1, len(data)], "data": data})
    (reply,) = _send(server, "/v2/models/ensemble/infer", {"inputs": inputs})
    outputs = {output["name"]: output["data"] for output in reply["outputs"]}
    return Answer(outputs["text_output"], outputs["seed"][0])


def _yuan(server, prompt, settings):
    body = {"ques_list": [{"ques": prompt}]} | _renamed(settings, _YUAN_NAMES)
    (reply,) = _send(server, "/yuan", body, "PUT")
    if reply["errCode"] == 1:
        raise RefusedError(reply["exceptionMsg"])
    (output,) = reply["resData"]["output"]
    return Answer([output["ans"].removeprefix(prompt)], reply["resData"]["seed"])


def _triton_inputs(prompt, settings):
    return {"text_input": prompt, "exclude_input_in_output": True} | _renamed(
        settings, _TRITON_NAMES
    )


def _renamed(settings, names):
    return {names.get(name, name): value for name, value in settings.items()}


def _send(server, path, body, method="POST"):
    response = server.http.request(method, path, json=body)
    if response.status_code == 400:
        raise RefusedError(response.json()["error"])
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        return [response.json()]
    lines = response.text.split("\n\n")
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]

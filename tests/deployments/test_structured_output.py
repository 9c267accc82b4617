import json
import re
from pathlib import Path
from urllib.parse import unquote

import jsonschema
import openai
import pydantic
import pytest

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "kind": {"enum": ["鬱蒼", "<|im_end|>"]},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "maxItems": 3,
        },
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
}


def held_to(schema, **options):
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "reply", "schema": schema} | options,
        }
    }


def test_every_sample_validates_and_is_the_same_alone_or_streamed(fast_server):
    fields = {"seed": 1, "temperature": 1.5, "max_tokens": 150, **held_to(SCHEMA)}
    choices = fast_server.complete("A boat:", n=12, **fields).choices
    for choice in choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), SCHEMA)
    assert "".join(fast_server.pieces("A boat:", **fields)) == choices[0].text


def test_the_openai_client_parses_a_reply_that_would_rather_be_whitespace(fast_server):
    class Verdict(pydantic.BaseModel):
        floats: bool
        plan: Path = pydantic.Field(json_schema_extra={"maxLength": 3})

    newline = fast_server.http.post("/tokenize", json={"prompt": "\n"}).json()["tokens"][0]
    messages = [{"role": "user", "content": "Does a boat float?"}]
    reply = fast_server.client.chat.completions.parse(
        model=fast_server.model,
        messages=messages,
        response_format=Verdict,
        max_tokens=60,
        logit_bias={newline: 20},
    )
    assert (reply.choices[0].finish_reason, type(reply.choices[0].message.parsed)) == (
        "stop",
        Verdict,
    )


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_enforced_is_named_in_a_header_of_bounded_length(fast_server, stream):
    def header(*names):
        schema = {"properties": {name: {"uniqueItems": True} for name in names}}
        fields = {"prompt": "Hi", "max_tokens": 1, "stream": stream, **held_to(schema)}
        response = fast_server.http.post("/v1/completions", json=fields).raise_for_status()
        return response.headers.get("x-lockstep-unenforced")

    assert header() is None
    assert [unquote(entry) for entry in header("a/b", "鬱, \r\n%").split(", ")] == [
        "#/properties/a~1b/uniqueItems",
        "#/properties/鬱, \r\n%/uniqueItems",
    ]
    *listed, rest = (long := header(*map(str, range(300)))).split(", ")
    assert (len(long) <= 2000, rest) == (True, f"{300 - len(listed)} more")


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[A-C]{2}-[0-9]{3}"}, r"[A-C]{2}-[0-9]{3}"),
        ({"choice": ["yes", 'a "no" | \\', "🦜\x7f"]}, r'yes|a "no" \| \\|🦜\x7f'),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_regular_expressions_and_choices(fast_server, structure, pattern):
    def replies(**fields):
        reply = fast_server.chat("Say something.", n=6, temperature=2, seed=0, **fields)
        return [choice.message.content for choice in reply.choices]

    texts = replies(structured_outputs=structure)
    assert all(re.fullmatch(pattern, text) for text in texts)
    assert replies(**{f"guided_{kind}": guide for kind, guide in structure.items()}) == texts


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "yaml"}},
        {"response_format": {"type": "json_schema"}},
        held_to({"$ref": "#/$defs/absent"}),
        held_to({"enum": []}),
        held_to({"type": "array", "uniqueItems": True}, strict=True),
        held_to({"const": "x" * 300_000}),
        {"structured_outputs": {"regex": "("}},
        {"structured_outputs": {}},
        {"min_tokens": 5, "response_format": {"type": "json_object"}},
        {"ignore_eos": True, "response_format": {"type": "json_object"}},
    ],
    ids=lambda fields: str(fields)[-50:],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_before_any_stream_opens(fast_server, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        fast_server.chat("Hi", stream=True, **fields)
    assert caught.value.param.startswith(next(iter(fields)))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"allowed_token_ids": [100], "bad_token_ids": [100]}, "ban every token"),
        ({"allowed_token_ids": [2], "min_tokens": 2}, "ban every token"),
        ({"guided_choice": ["yes"], "allowed_token_ids": [100]}, "ban every token"),
        ({"guided_choice": ["yes"], "bad_words": ["yes"]}, "ban every token"),
        ({"guided_regex": "(?=a)a"}, "look-around"),
        ({"guided_json": "{"}, "guided_json.json: "),
    ],
    ids=str,
)
def test_settings_that_allow_no_reply_are_the_caller_s_fault(fast_server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        fast_server.complete("Hi", **fields)

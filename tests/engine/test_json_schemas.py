"""Schemas as Pydantic and Zod write them, and replies drawn at random from their token masks."""

import json
import re
from pathlib import Path

import jsonschema
import pydantic
import pytest
import regex

from lockstep.engine.chat.grammar import ReplyGrammar
from lockstep.engine.chat.reasoning import THINK
from lockstep.engine.chat.request import ChatRequest, Tool
from lockstep.engine.chat.tools.formats import HERMES
from lockstep.engine.errors import RequestError
from lockstep.engine.text.grammars import json_grammar
from lockstep.engine.text.json_schema.rewriting import schema_rule
from lockstep.engine.text.json_schema.width import MAX_WIDTH
from lockstep.engine.text.rules import grammar_of
from lockstep.engine.text.structured import ResponseFormat, StructuredOutputs
from support.grammars import allows, walk
from support.models import tokenizer_in
from support.pydantic_models import DECIMALS, LEAVES, Colour, generated_model

SAMPLES = Path(__file__).with_name("schemas")


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return tokenizer_in(tiny_model)


def replies(tokenizer, schema, count):
    grammar = json_grammar(schema)
    return [walk(tokenizer, grammar, seed, haste=0.3) for seed in range(count)]


def test_replies_are_valid_for_each_of_pydantic_s_types(tokenizer):
    for adapter in map(pydantic.TypeAdapter, LEAVES):
        for reply in replies(tokenizer, adapter.json_schema(), 6):
            adapter.validate_json(reply)


def test_replies_are_valid_for_generated_models(tokenizer):
    for model in map(generated_model, range(30)):
        for reply in replies(tokenizer, model.model_json_schema(), 2):
            model.model_validate_json(reply)


def test_a_decimal_keeps_to_its_digits_and_bounds(tokenizer):
    schemas = json.loads((SAMPLES / "decimals_of_pydantic_2.12.json").read_text())
    for decimal, schema in zip(DECIMALS, schemas, strict=True):
        assert allows(tokenizer, json_grammar(schema), "9.75")
        for reply in replies(tokenizer, schema, 10):
            pydantic.TypeAdapter(decimal).validate_json(reply)


def _pattern(validator, pattern, instance, schema):
    """`re` knows no Unicode properties."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern}")


def test_replies_are_valid_for_what_zod_writes(tokenizer):
    unenforced = {}
    for name, schema in json.loads((SAMPLES / "zod.json").read_text()).items():
        if paths := schema_rule(schema, is_strict=False).unenforced:
            unenforced[name] = paths
            continue
        draft = jsonschema.validators.validator_for(schema)
        validator = jsonschema.validators.extend(draft, {"pattern": _pattern})(schema)
        for reply in replies(tokenizer, schema, 2):
            validator.validate(json.loads(reply))
    assert unenforced == {"zod 4.6: jwt": ("#/format",)}


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "2000-02-29", "0001-12-31"], ["2023-02-29", "1900-02-29"]),
        ("date-time", ["2025-01-31T23:59:59.5+05:30"], ["2025-01-31T23:59:60Z"]),
        ("duration", ["P3Y6M4DT12H30M5S", "PT3600S", "P2W"], ["P", "PT"]),
        ("email", ["o'neil.a+b@mail.example.co.uk"], ["a@b", "a..b@c.de"]),
        ("name-email", ["Ann Lee <a@b.org>", "a@b.org"], ["Ann Lee"]),
        ("uri", ["s3://u:p@a-b.c:9000/d%20e?f=g#h", "urn:isbn:1", "file:///a"], ["a b", "/a"]),
        ("uri", ["http://[::1]/", "http://10.0.0.1"], ["http://a:65536", "http://1.2.3.256"]),
        ("ipv6", ["::", "fe80::1", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4::5:6:7:8"]),
        ("ipvanynetwork", ["172.16.0.0/12", "2001:db8::/32", "::/0"], ["172.17.0.0/12"]),
        ("fraction", ["-1/3", "2"], ["1/0"]),
        ("path", ["C:\\a b\\鬱", ""], []),
    ],
)
def test_a_format_admits_what_people_write(tokenizer, name, good, bad):
    grammar = json_grammar({"type": "string", "format": name})
    texts = {text: json.dumps(text, ensure_ascii=False) for text in good + bad}
    assert [text for text in texts if allows(tokenizer, grammar, texts[text])] == good


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def tagged(tag):
    return {"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]}


def closed(name):
    properties = {"properties": {name: {}}, "required": [name]}
    return {"type": "object", "additionalProperties": False} | properties


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (schema_of(set[Colour]), [[], ["緑", "red"], ["red", "緑"]], [["red", "red"]]),
        (schema_of(dict[Colour, int]), [{}, {"red": 1, "緑": 2}], [{"pink": 1}]),
        ({"type": "object", "required": None, "properties": None}, [{"a": 1}], [1]),
        ({"type": "string", "required": True, "format": None}, ["a"], [1]),
        ({"type": "integer", "format": "int64"}, [1], ["a"]),
        ({"const": None}, [None], [1]),
        ({"const": {"title": None}}, [{"title": None}], [{}]),
        (closed("description"), [{"description": 1}], [{}]),
        ({"oneOf": [tagged(1), tagged(2)]}, [{"tag": 2}], [{"tag": 3}]),
        ({"oneOf": [closed("a"), closed("b")]}, [{"b": 1}], [{"a": 1, "b": 1}]),
        ({"allOf": [tagged(1), {"patternProperties": {"^x": {}}}]}, [{"tag": 1, "x": 1}], [{}]),
        ({"$id": "T0", "type": "array", "items": {"$ref": "T0"}}, [[[]]], [[1]]),
        ({"$ref": "#a", "$defs": {"b": {"$anchor": "a", "type": "null"}}}, [None], [1]),
        ({"pattern": r"^(?=.*\d)(?=.*[A-Z]).{3}$"}, ["a1B"], ["a1b", "abC", "a1Bc"]),
        ({"pattern": r"^[^[\]]{,2}{$"}, ["ab{"], ["[{", "abc{"]),
        ({"x-guidance": {"lenient": True}, "type": "array"}, [[1, 2]], [1]),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_grammar_admits_what_fits_and_nothing_else(tokenizer, schema, good, bad):
    grammar = json_grammar(schema)
    admitted = [
        each
        for each in good + bad
        if allows(tokenizer, grammar, json.dumps(each, ensure_ascii=False))
    ]
    assert admitted == good


def within(schema):
    """As the definition of a required property."""
    properties = {"properties": {"a": {"$ref": "#/$defs/A"}}, "required": ["a"]}
    return {"type": "object", "$defs": {"A": schema}} | properties


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (schema_of(set[str]), "uniqueItems"),
        (schema_of(re.Pattern), "format"),
        (schema_of(pydantic.Json[int]), "contentSchema"),
        (schema_of(dict[pydantic.constr(pattern="^a+$", max_length=2), int]), "propertyNames"),
        ({"type": "string", "pattern": r"(a)\1"}, "pattern"),
        ({"type": "string", "pattern": r"^(?!a)\b"}, "pattern"),
        ({"type": "number", "multipleOf": 1e-12}, "multipleOf"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"not": {"type": "null"}}, "not"),
        ({"patternProperties": {"^a": {}, "b$": {}}}, "patternProperties"),
        ({"propertyNames": {"type": "integer"}}, "propertyNames"),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, "minProperties"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_what_cannot_be_enforced_is_named_and_refused_only_if_strict(tokenizer, schema, keyword):
    path = f"#/$defs/A/{keyword}"
    rule = schema_rule(within(schema), is_strict=False)
    assert rule.unenforced == (path,)
    assert "a" in json.loads(walk(tokenizer, grammar_of(rule.text), 0, haste=0.3))
    with pytest.raises(RequestError, match=re.escape(f"at f{path}: ")):
        schema_rule(within(schema), is_strict=True, name="f")


def test_a_pipeline_logs_what_is_not_enforced(caplog):
    named = {"schema": schema_of(set[str])}
    assert ResponseFormat(type="json_schema", json_schema=named).grammar("response_format")
    assert "#/uniqueItems" in caplog.text


def optional(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"type": "colour"}, "/type"),
        ({"enum": []}, ""),
        ({"type": "integer", "minimum": 2, "maximum": 1}, ""),
        ({"minLength": "3"}, "/minLength"),
        ({"required": [1]}, "/required"),
        ({"multipleOf": 0}, "/multipleOf"),
        ({"pattern": "(a"}, "/pattern"),
        ({"properties": {"b": "string"}}, "/properties/b"),
        ({"$ref": "#/$defs/absent"}, "/$ref"),
        ({"$ref": "#/type/deeper"}, "/$ref"),
        ({"$ref": "other.json"}, "/$ref"),
        ({"$ref": "#/$defs/A"}, ""),
        ({"items": {"maxItems": 1, "$ref": "#/$defs/A"}}, ""),
        (optional(MAX_WIDTH + 1), ""),
        ({"anyOf": [optional(MAX_WIDTH // 2 + 1)] * 2}, ""),
        ({"anyOf": [{"items": {"const": n}} for n in range(MAX_WIDTH + 1)]}, ""),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_schema_that_would_fail_is_refused_with_the_place(schema, place):
    with pytest.raises(RequestError, match=re.escape(f"at f#/$defs/A{place}: ")):
        schema_rule(within(schema), is_strict=False, name="f")


def test_references_can_neither_overflow_the_stack_nor_multiply_without_end():
    def chain(length, link):
        links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
        return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}

    assert json_grammar(chain(90, lambda next: {"items": next}))
    with pytest.raises(RequestError, match="references deep"):
        json_grammar(chain(2000, lambda next: {"items": next}))
    with pytest.raises(RequestError, match="too large"):
        json_grammar(chain(60, lambda next: {"oneOf": [next, next]}))


def test_the_widest_object_a_large_union_and_the_longest_choice_reach_their_end(tokenizer):
    reply = json.dumps({"p0": "a", "p1": "b", f"p{MAX_WIDTH - 1}": "c"})
    assert allows(tokenizer, json_grammar(optional(MAX_WIDTH)), reply)

    kinds = [tagged(n) for n in range(100)]
    for kind in kinds:
        kind["properties"] |= optional(30)["properties"]
    assert allows(tokenizer, json_grammar({"anyOf": kinds}), '{"tag": 99, "p29": "a"}')

    choices = ["", *(f"label {n}" for n in range(9999))]
    grammar = grammar_of(StructuredOutputs(choice=choices).rule().text)
    assert all(allows(tokenizer, grammar, choice) for choice in choices[::1111])
    assert not allows(tokenizer, grammar, "label")


def test_descriptions_do_not_count_toward_a_grammar_s_size(tokenizer):
    argument = {"type": "boolean", "description": "这个参数的用途。" * 100}
    schema = {"type": "object", "properties": {f"参数{n}": argument for n in range(12)}}
    tools = [Tool(name=f"f{n}", parameters=schema, strict=True) for n in range(40)]
    request = ChatRequest(messages=[], tools=tools, tool_choice="required")
    grammar = ReplyGrammar(request, HERMES, THINK, {}).text(None, "never")
    assert allows(tokenizer, grammar, HERMES.write([{"name": "f39", "arguments": {"参数3": True}}]))

"""Tools in prompts, grammars and replies, in each tool-call format, with no model."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.grammar import ReplyGrammar
from lockstep.engine.chat.reasoning import THINK
from lockstep.engine.chat.request import ChatRequest, Tool
from lockstep.engine.chat.tools.formats import (
    DEEPSEEK_V3,
    GEMMA_4,
    HERMES,
    LLAMA_3,
    MISTRAL,
    PYTHONIC,
    QWEN3_CODER,
    TOOL_CALL_FORMATS,
)
from lockstep.engine.chat.tools.parser import ToolCallDelta, ToolParser
from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.rules import Rule, json_rule
from lockstep.engine.text.tokenizer import Tokenizer
from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.json_file import JsonVocabulary
from support.grammars import allows, ids_of, walk
from support.models import TINY_TEMPLATE, sentencepiece_tokenizer

SCHEMAS = {
    "now": {"type": "object", "additionalProperties": False},
    "brew": {
        "type": "object",
        "properties": {
            "kind": {"$ref": "#/$defs/kind"},
            "note": {"type": "string", "enum": ["", "7"]},
            "cups": {"type": "integer", "minimum": 1, "maximum": 9},
            "sweet": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "extras": {"type": "array", "items": {"$ref": "#/$defs/kind"}},
            "for": {
                "type": "object",
                "properties": {"seat": {"enum": [1, "bar"]}},
                "additionalProperties": False,
            },
        },
        "required": ["kind", "cups"],
        "additionalProperties": False,
        "$defs": {"kind": {"enum": ["green", "}鬱\\"]}},
    },
}
TOOLS = [Tool(name=name, parameters=schema, strict=True) for name, schema in SCHEMAS.items()]
CONTROLS = [
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "[ARGS]",
    "｜DSML｜",
    '<|"|>',
    "<|tool_call>",
    "<|channel|>",
]
CONTROLS += re.findall("<｜.*?｜>", DEEPSEEK_V3.markup)
each_format = pytest.mark.parametrize(
    "call_format", TOOL_CALL_FORMATS, ids=lambda each: each.opening + each.head
)
TEMPLATES = {
    HERMES: """{% for c in m.tool_calls %}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}""",
    MISTRAL: """[TOOL_CALLS] [{% for c in m.tool_calls %}{{ c.function | tojson }}
{{- raise_exception('bad id') if c.id | length != 9 }}{% endfor %}]""",
    LLAMA_3: """{{ raise_exception('one call at a time') if m.tool_calls | length > 1 }}
{%- set f = m.tool_calls[0].function %}
{{- {"name": f.name, "parameters": f.arguments} | tojson }}""",
}


@pytest.fixture(scope="module")
def tokenizer():
    backend = sentencepiece_tokenizer()
    backend.add_special_tokens(CONTROLS)
    return Tokenizer(JsonVocabulary(backend), TokenizerConfig(), Conventions())


def grammar_of(tokenizer, call_format, start="optional", content=None, **fields):
    request = ChatRequest(messages=[], **{"tools": TOOLS, "parallel_tool_calls": False} | fields)
    return ReplyGrammar(request, call_format, THINK, tokenizer.control_tokens).text(content, start)


def read(call_format, *pieces, is_cut=False):
    parser, text, calls = ToolParser(call_format, SCHEMAS), "", []
    for number, piece in enumerate(pieces, start=1):
        is_last = number == len(pieces)
        content, deltas = parser.add(piece, is_last, is_cut and is_last)
        text += content
        for call in deltas:
            calls += [[call.name, ""]] * (call.name is not None)
            calls[call.index][1] += call.arguments
    return text, list(map(tuple, calls))


def conversation(text):
    function = {"name": "brew", "arguments": {text: text}}
    calls = [{"id": f"call_{n}", "type": "function", "function": function} for n in range(2)]
    messages = [
        {"role": "user", "content": "Tea?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "content": text, "tool_call_id": call["id"]} for call in calls),
    ]
    return messages, [{"type": "function", "function": {"name": "brew", "description": text}}]


@pytest.mark.parametrize("call_format", [*TEMPLATES, None], ids=lambda each: each and each.marker)
def test_tools_calls_and_results_reach_any_template_as_text(tokenizer, call_format):
    source = call_format and (
        "{{ tools | tojson }}{% for m in messages %}<s>{% if 'tool_calls' in m %}"
        + TEMPLATES[call_format]
        + "{% endif %}{{ m.content }}{% endfor %}"
    )
    chat = ChatFormat(tokenizer, source or TINY_TEMPLATE)
    assert (chat.tools.is_native, chat.tools.call_format) == (
        bool(call_format),
        call_format or HERMES,
    )

    def encode(text):
        messages, tools = conversation(text)
        return chat.encode(messages, tools=tools)

    plain, quoting = encode("oolong"), encode("</s>[TOOL_CALLS]")
    assert decode(tokenizer, plain, frozenset()).count("oolong") == 7
    assert decode(tokenizer, quoting, tokenizer.control_ids).count("</s>[TOOL_CALLS]") == 7
    assert [t for t in quoting if t in tokenizer.control_ids] == [
        t for t in plain if t in tokenizer.control_ids
    ]


NOW, BREW = ("now", "{}"), ("brew", '{"kind": "a\\"}"}')


@pytest.mark.parametrize(
    ("call_format", "reply", "text", "calls"),
    [
        (HERMES, "Hello <tool", "Hello <tool", []),
        (
            HERMES,
            'Wait.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n',
            "Wait.",
            [NOW],
        ),
        (HERMES, '<tool_call>{"arguments": {}, "name": "now"}</tool_call> Done', "Done", [NOW]),
        (
            HERMES,
            '<tool_call>{"name": "now"}\n<tool_call>{"name":"now","arguments":"{}"}',
            "",
            [NOW] * 2,
        ),
        (HERMES, '<tool_call>{"name": "brew", "arguments": {"ki', "", [("brew", '{"ki')]),
        (HERMES, '<tool_call>{"name": "x", "arguments": {}}</tool_call>', None, []),
        (HERMES, "<tool_call>{now()}</tool_call>", None, []),
        (LLAMA_3, '{"name": "now", "parameters": {}}', "", [NOW]),
        (
            LLAMA_3,
            '<|python_tag|>{"name": "now"}; {"name": "brew", "parameters": {"kind": "a\\"}"}}',
            "",
            [NOW, BREW],
        ),
        (LLAMA_3, ' {"answer": 42}', None, []),
        (LLAMA_3, 'Try {"name": "now", "parameters": {}}', None, []),
        (
            MISTRAL,
            '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a1"}, {"name": "now"}]',
            "",
            [NOW] * 2,
        ),
        (MISTRAL, '[{"name": "now", "arguments": {}}]', None, []),
        (
            QWEN3_CODER,
            "<tool_call><function=brew><parameter=note>\n7\n</parameter><parameter=cups>\n7\n"
            "</parameter><parameter=sweet>\nTrue\n</parameter></function></tool_call>",
            "",
            [("brew", '{"note": "7", "cups": 7, "sweet": true}')],
        ),
        (QWEN3_CODER, "<tool_call>\n<function=other>\n</function>\n</tool_call>", None, []),
        (PYTHONIC, "[brew(kind='a\"}'), now()]", "", [BREW, NOW]),
        (PYTHONIC, "[1, 2] or [now()]", None, []),
    ],
)
def test_calls_are_told_from_text(call_format, reply, text, calls):
    expected = (reply if text is None else text, calls)
    assert read(call_format, reply) == read(call_format, *reply) == expected


SCRAPS = st.sampled_from(
    [
        *(each.marker for each in TOOL_CALL_FORMATS),
        *(each.head_of(name) for each in (HERMES, LLAMA_3) for name in ("now", "other")),
        *["</tool_call>", '{"name": "now"}', '{"a": "}"}', ', "id": "a"', " " * 9, "tea"],
        *'{}[]";,\\\n<',
    ]
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    call_format=st.sampled_from(TOOL_CALL_FORMATS),
    scraps=st.lists(SCRAPS, max_size=12),
    data=st.data(),
)
def test_a_reply_reads_the_same_wherever_it_is_cut(call_format, scraps, data):
    call = call_format.write([{"name": "brew", "arguments": {"kind": "}"}}] * 2)
    place = data.draw(st.integers(0, len(call)))
    reply = data.draw(st.sampled_from(["", call[:place]])) + "".join(scraps) + call[place:]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)))))
    pieces = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    text, calls = read(call_format, reply)
    assert read(call_format, *pieces) == read(call_format, *reply, "") == (text, calls)
    assert calls or text == reply


@each_format
def test_calls_that_are_cut_short_leave_no_markup_in_the_text(call_format):
    reply = call_format.write([{"name": "now", "arguments": {}}] * (1 + call_format.is_parallel))
    announced = "Yes." + call_format.marker * call_format.is_bare + reply
    for end in range(1, len(reply)):
        _, calls = read(call_format, *reply[:end])
        assert len(calls) == reply[: end - 1].count(call_format.head_of("now"))
    for end in range(len("Yes." + call_format.marker), len(announced)):
        assert read(call_format, *announced[:end], is_cut=True)[0] == "Yes."
    assert read(call_format, "Write " + call_format.marker)[0] == "Write " + call_format.marker


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("call_format", [HERMES, LLAMA_3], ids=lambda each: each.marker)
def test_a_grammar_leaves_a_call_that_is_drafted_in_reasoning_free(tokenizer, call_format, is_open):
    draft, call = (call_format.write([{"name": name, "arguments": {}}]) for name in ("brew", "now"))
    reasoning = "\n<think>" * (not is_open) + f"{draft} No.</think>"
    grammar = grammar_of(tokenizer, call_format, "open" if is_open else "optional")
    assert allows(tokenizer, grammar, reasoning + call)
    assert allows(tokenizer, grammar, reasoning + "\n\n" + call)
    assert allows(tokenizer, grammar, reasoning + "Hello")
    assert allows(tokenizer, grammar, reasoning)
    assert not allows(tokenizer, grammar, reasoning + draft)  # it lacks its arguments


def test_arguments_stream_before_the_call_ends():
    parser = ToolParser(HERMES, SCHEMAS)
    opening = '<tool_call>\n{"name": "brew", "arguments": {"k'
    assert parser.add(opening, False) == ("", [ToolCallDelta(0, "brew", '{"k')])
    assert parser.add("ind", False) == ("", [ToolCallDelta(0, None, "ind")])


@pytest.mark.parametrize("is_parallel", [False, True])
@each_format
def test_whatever_a_grammar_allows_reads_as_valid_calls(tokenizer, call_format, is_parallel):
    fields = {"parallel_tool_calls": is_parallel}
    only = grammar_of(tokenizer, call_format, "never", tool_choice="required", **fields)
    free, counts = grammar_of(tokenizer, call_format, **fields), set()
    start = call_format.opening or call_format.marker
    announced = ids_of(tokenizer, start)
    for seed in range(8):
        forced = read(call_format, walk(tokenizer, only, seed))
        chosen = read(call_format, walk(tokenizer, free, seed, announced))
        for text, calls in (forced, chosen):
            assert text == ""
            counts.add(min(len(calls), 2))
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        assert read(call_format, walk(tokenizer, free, seed, [300]))[1] == []
    assert counts == {1, 1 + (is_parallel and call_format.is_parallel)}


@pytest.mark.parametrize("call_format", [HERMES, MISTRAL], ids=lambda each: each.marker)
def test_a_reply_may_be_a_call_or_structured(tokenizer, call_format):
    grammar = grammar_of(tokenizer, call_format, "never", Rule(json_rule({"const": [1]})))
    replies = [read(call_format, walk(tokenizer, grammar, seed)) for seed in range(16)]
    assert {(text, len(calls)) for text, calls in replies} == {("[1]", 0), ("", 1)}


TEXT = st.text("a \n\"'\\,:)]}鬱1", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 99) | TEXT,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b c:d"]), inner)
    ),
    max_leaves=4,
)
TYPES = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}


def schema_of(value):
    schema = {"type": TYPES.get(type(value), "null")}
    if isinstance(value, dict):
        return schema | {"properties": {key: schema_of(item) for key, item in value.items()}}
    return schema | (
        {"items": {"anyOf": list(map(schema_of, value))}}
        if value and isinstance(value, list)
        else {}
    )


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    call_format=st.sampled_from(TOOL_CALL_FORMATS),
    arguments=st.dictionaries(st.sampled_from(["a", "ab", "b c", "dc:e"]), VALUES),
)
def test_any_arguments_fit_their_grammar_and_read_back(tokenizer, call_format, arguments):
    arguments = json.loads(json.dumps(arguments, sort_keys=True))
    reply, schema = call_format.write([{"name": "f", "arguments": arguments}]), schema_of(arguments)
    parser = ToolParser(call_format, {"f": schema})
    deltas = [parser.add(piece, is_last=not piece) for piece in [*reply, ""]]
    assert "".join(content for content, _ in deltas) == ""
    assert json.loads("".join(it.arguments for _, calls in deltas for it in calls)) == arguments
    grammar = grammar_of(tokenizer, call_format, tools=[Tool(name="f", parameters=schema)])
    assert allows(tokenizer, grammar, reply)


TEXT_SCHEMA = {"type": "string"}
NODE = {
    "type": "object",
    "properties": {key: {"anyOf": [{"$ref": "#"}, {"type": "null"}]} for key in "abcdefghij"},
}


@pytest.mark.parametrize("call_format", [QWEN3_CODER, GEMMA_4], ids=["raw", "literal"])
@pytest.mark.parametrize(
    ("schema", "fitting", "other"),
    [
        ({"additionalProperties": TEXT_SCHEMA}, {"a": "12"}, None),
        ({"anyOf": [{"properties": {"a": TEXT_SCHEMA}}]}, {"a": "true"}, None),
        (
            {
                "properties": {"a": {"allOf": [{"$ref": "#/$defs/a"}]}},
                "$defs": {"a": {"enum": ["1"]}},
            },
            {"a": "1"},
            {"a": "2"},
        ),
        (
            {"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/properties/a"}}},
            {"b": 1},
            {"b": "x"},
        ),
        (
            {"properties": {"a": {"anyOf": [{"anyOf": [{"type": "integer"}]}]}}},
            {"a": 1},
            {"a": "x"},
        ),
        ({"properties": {"a": {"type": ["string", "number"]}}}, {"a": "1e999"}, None),
        (NODE, {"a": {"b": None}}, {"a": 1}),
    ],
    ids=range(7),
)
def test_values_take_their_types_from_any_kind_of_schema(
    tokenizer, call_format, schema, fitting, other
):
    def written(arguments):
        return call_format.write([{"name": "f", "arguments": arguments}])

    _, calls = ToolParser(call_format, {"f": schema}).add(written(fitting), is_last=True)
    assert json.loads(calls[0].arguments) == fitting
    tools = [Tool(name="f", parameters=schema)]
    grammar = grammar_of(tokenizer, call_format, tools=tools, tool_choice="required")
    assert allows(tokenizer, grammar, written(fitting))
    assert not (other and allows(tokenizer, grammar, written(other)))


def test_the_grammar_and_the_parser_end_a_raw_string_alike(tokenizer):
    schema = {"properties": {"a": TEXT_SCHEMA, "b": TEXT_SCHEMA}}
    grammar = grammar_of(tokenizer, QWEN3_CODER, tools=[Tool(name="f", parameters=schema)])
    reply = QWEN3_CODER.write([{"name": "f", "arguments": {"a": "", "b": "v"}}]).replace(
        "\n\n", "\n"
    )
    assert allows(tokenizer, grammar, reply)
    assert (
        ToolParser(QWEN3_CODER, {"f": schema}).add(reply, True)[1][0].arguments
        == '{"a": "", "b": "v"}'
    )
    assert not allows(tokenizer, grammar, reply.replace("v\n", "v</parameter> w\n"))

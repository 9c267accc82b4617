"""Tools in prompts, grammars and replies, in each tool-call format, with no model."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.reasoning import THINK
from lockstep.engine.chat.tools.formats import HERMES, LLAMA_3, MISTRAL, TOOL_CALL_FORMATS
from lockstep.engine.chat.tools.grammar import CallGrammar
from lockstep.engine.chat.tools.parser import ToolCallDelta, ToolParser
from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.rules import json_rule
from lockstep.engine.text.tokenizer import Tokenizer
from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.json_file import JsonVocabulary
from support.grammars import allows, walk
from support.models import TINY_TEMPLATE, sentencepiece_tokenizer

SCHEMAS = {
    "now": {"type": "object", "additionalProperties": False},
    "brew": {
        "type": "object",
        "properties": {
            "kind": {"$ref": "#/$defs/kind"},
            "note": {"maxLength": 4, "type": "string"},
        },
        "required": ["kind", "note"],
        "additionalProperties": False,
        "$defs": {"kind": {"enum": ["green", "}鬱\\", "</s>"]}},
    },
}
RULES = {name: json_rule(schema) for name, schema in SCHEMAS.items()}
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
    backend.add_special_tokens(["[TOOL_CALLS]", "<|python_tag|>"])
    return Tokenizer(JsonVocabulary(backend), TokenizerConfig(), Conventions())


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
    ],
)
def test_calls_are_told_from_text(call_format, reply, text, calls):
    expected = (reply if text is None else text, calls)
    assert read(call_format, reply) == read(call_format, *reply) == expected


SCRAPS = st.sampled_from(
    [
        *(each.marker for each in TOOL_CALL_FORMATS),
        *(each.head(name) for each in (HERMES, LLAMA_3) for name in ("now", "other")),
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


@pytest.mark.parametrize("call_format", TOOL_CALL_FORMATS, ids=lambda each: each.opening)
def test_calls_that_are_cut_short_leave_no_markup_in_the_text(call_format):
    reply = call_format.write([{"name": "now", "arguments": {}}] * 2)
    announced = "Yes." + reply if call_format.opening else "Yes." + call_format.marker + reply
    for end in range(1, len(reply)):
        _, calls = read(call_format, *reply[:end])
        assert len(calls) == reply[:end].count(call_format.head("now") + "{")
    for end in range(len("Yes." + call_format.marker), len(announced)):
        assert read(call_format, *announced[:end], is_cut=True)[0] == "Yes."
    assert read(call_format, "Write " + call_format.marker)[0] == "Write " + call_format.marker


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("call_format", [HERMES, LLAMA_3], ids=lambda each: each.marker)
def test_a_grammar_leaves_a_call_that_is_drafted_in_reasoning_free(tokenizer, call_format, is_open):
    draft, call = (call_format.write([{"name": name, "arguments": {}}]) for name in ("brew", "now"))
    reasoning = "\n<think>" * (not is_open) + f"{draft} No.</think>"
    calls = CallGrammar(call_format, tokenizer.control_tokens, RULES, is_parallel=False)
    grammar = calls.text_then_calls(THINK, is_open)
    assert allows(tokenizer, grammar, reasoning + call)
    assert allows(tokenizer, grammar, reasoning + "Hello")
    assert allows(tokenizer, grammar, reasoning)
    assert not allows(tokenizer, grammar, reasoning + draft)  # it lacks its arguments


def test_arguments_stream_before_the_call_ends():
    parser = ToolParser(HERMES, SCHEMAS)
    opening = '<tool_call>\n{"name": "brew", "arguments": {"k'
    assert parser.add(opening, False) == ("", [ToolCallDelta(0, "brew", '{"k')])
    assert parser.add("ind", False) == ("", [ToolCallDelta(0, None, "ind")])


@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.parametrize("call_format", TOOL_CALL_FORMATS, ids=lambda each: each.opening)
def test_whatever_a_grammar_allows_reads_as_valid_calls(tokenizer, call_format, is_parallel):
    grammar = CallGrammar(call_format, tokenizer.control_tokens, RULES, is_parallel)
    announced = tokenizer.encode(call_format.marker, add_special_tokens=False)
    free, counts = grammar.text_then_calls(THINK, is_reasoning_open=False), set()
    for seed in range(6):
        forced = read(call_format, walk(tokenizer, grammar.only_calls(), seed))
        chosen = read(call_format, walk(tokenizer, free, seed, announced))
        for text, calls in (forced, chosen):
            assert text == ""
            counts.add(min(len(calls), 2))
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        assert read(call_format, walk(tokenizer, free, seed, [300]))[1] == []
    assert counts == {1, 1 + is_parallel}


@pytest.mark.parametrize("call_format", [HERMES, MISTRAL], ids=lambda each: each.marker)
def test_a_reply_may_be_a_call_or_structured(tokenizer, call_format):
    calls = CallGrammar(call_format, tokenizer.control_tokens, RULES, is_parallel=False)
    grammar = calls.calls_or(json_rule({"const": [1]}))
    replies = [read(call_format, walk(tokenizer, grammar, seed)) for seed in range(16)]
    assert {(text, len(calls)) for text, calls in replies} == {("[1]", 0), ("", 1)}

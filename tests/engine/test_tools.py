"""Tools in prompts, grammars and replies, in each dialect, with no model."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.tools.formats import HERMES, LLAMA_3, MISTRAL, TOOL_CALL_FORMATS
from lockstep.engine.chat.tools.grammar import CallGrammar
from lockstep.engine.chat.tools.parser import ToolParser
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


def read(dialect, *pieces, is_cut=False, **options):
    reader, text, calls = ToolParser(dialect, SCHEMAS, **options), "", []
    for number, piece in enumerate(pieces, start=1):
        is_last = number == len(pieces)
        reading = reader.add(piece, is_last, is_cut and is_last)
        text += reading.text
        for call in reading.calls:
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


@pytest.mark.parametrize("dialect", [*TEMPLATES, None], ids=lambda each: each and each.marker)
def test_tools_calls_and_results_reach_any_template_as_text(tokenizer, dialect):
    source = dialect and (
        "{{ tools | tojson }}{% for m in messages %}<s>{% if 'tool_calls' in m %}"
        + TEMPLATES[dialect]
        + "{% endif %}{{ m.content }}{% endfor %}"
    )
    chat = ChatFormat(tokenizer, source or TINY_TEMPLATE)
    assert (chat.tools.is_native, chat.tools.dialect) == (bool(dialect), dialect or HERMES)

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
    ("dialect", "reply", "text", "calls"),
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
def test_calls_are_told_from_text(dialect, reply, text, calls):
    expected = (reply if text is None else text, calls)
    assert read(dialect, reply) == read(dialect, *reply) == expected


SCRAPS = st.sampled_from(
    [
        *(each.marker for each in TOOL_CALL_FORMATS),
        *(each.head(name) for each in (HERMES, LLAMA_3) for name in ("now", "other")),
        *["</tool_call>", '{"name": "now"}', '{"a": "}"}', ', "id": "a"', " " * 9, "tea"],
        *["<think>", "</think>"],
        *'{}[]";,\\\n<',
    ]
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    dialect=st.sampled_from(TOOL_CALL_FORMATS), scraps=st.lists(SCRAPS, max_size=12), data=st.data()
)
def test_a_reply_reads_the_same_wherever_it_is_cut(dialect, scraps, data):
    call = dialect.write([{"name": "brew", "arguments": {"kind": "}"}}] * 2)
    place = data.draw(st.integers(0, len(call)))
    reply = data.draw(st.sampled_from(["", call[:place]])) + "".join(scraps) + call[place:]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)))))
    pieces = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    text, calls = read(dialect, reply)
    assert read(dialect, *pieces) == read(dialect, *reply, "") == (text, calls)
    assert calls or text == reply


@pytest.mark.parametrize("dialect", TOOL_CALL_FORMATS, ids=lambda each: each.opening)
def test_calls_that_are_cut_short_leave_no_markup_in_the_text(dialect):
    reply = dialect.write([{"name": "now", "arguments": {}}] * 2)
    announced = "Yes." + reply if dialect.opening else "Yes." + dialect.marker + reply
    for end in range(1, len(reply)):
        text, calls = read(dialect, *reply[:end], is_forced=True)
        assert (text, len(calls)) == ("", reply[:end].count(dialect.head("now") + "{"))
    for end in range(len("Yes." + dialect.marker), len(announced)):
        assert read(dialect, *announced[:end], is_cut=True)[0] == "Yes."
    assert read(dialect, "Write " + dialect.marker)[0] == "Write " + dialect.marker


@pytest.mark.parametrize("is_thinking", [False, True])
@pytest.mark.parametrize("dialect", [HERMES, LLAMA_3], ids=lambda each: each.marker)
def test_a_call_that_is_drafted_in_a_thought_is_no_call(tokenizer, dialect, is_thinking):
    draft, call = (dialect.write([{"name": name, "arguments": {}}]) for name in ("brew", "now"))
    thought = "\n<think>" * (not is_thinking) + f"{draft} No.</think>"
    reply = thought + call
    for pieces in ([reply], reply):
        assert read(dialect, *pieces, is_thinking=is_thinking) == (thought, [NOW])
    assert read(dialect, thought[:-3], is_thinking=is_thinking, is_cut=True) == (thought[:-3], [])

    calls = CallGrammar(dialect, tokenizer.control_tokens, RULES, is_parallel=False)
    grammar = calls.text_then_calls(is_thinking)
    assert allows(tokenizer, grammar, reply)
    assert allows(tokenizer, grammar, thought + "Hello")
    assert allows(tokenizer, grammar, thought)
    assert not allows(tokenizer, grammar, thought + draft)  # it lacks its arguments


def test_arguments_stream_before_the_call_ends():
    reader = ToolParser(HERMES, SCHEMAS)
    assert (
        reader.add('<tool_call>\n{"name": "brew", "arguments": {"k', False).calls[0].name == "brew"
    )
    assert reader.add("ind", False).calls[0].arguments == "ind"


@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.parametrize("dialect", TOOL_CALL_FORMATS, ids=lambda each: each.opening)
def test_whatever_a_grammar_allows_reads_as_valid_calls(tokenizer, dialect, is_parallel):
    grammar = CallGrammar(dialect, tokenizer.control_tokens, RULES, is_parallel)
    announced = tokenizer.encode(dialect.marker, add_special_tokens=False)
    counts = set()
    for seed in range(6):
        forced = read(dialect, walk(tokenizer, grammar.only_calls(), seed))
        chosen = read(dialect, walk(tokenizer, grammar.text_then_calls(), seed, announced))
        for text, calls in (forced, chosen):
            assert text == ""
            counts.add(min(len(calls), 2))
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        assert read(dialect, walk(tokenizer, grammar.text_then_calls(), seed, [300]))[1] == []
    assert counts == {1, 1 + is_parallel}


@pytest.mark.parametrize("dialect", [HERMES, MISTRAL], ids=lambda each: each.marker)
def test_a_reply_may_be_a_call_or_structured(tokenizer, dialect):
    calls = CallGrammar(dialect, tokenizer.control_tokens, RULES, is_parallel=False)
    grammar = calls.calls_or(json_rule({"const": [1]}))
    replies = [read(dialect, walk(tokenizer, grammar, seed)) for seed in range(16)]
    assert {(text, len(calls)) for text, calls in replies} == {("[1]", 0), ("", 1)}

"""From a `ChatRequest` to a prompt, and from a reply to `ChatDelta`s, with no protocol or model."""

from copy import copy
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.messages import ChatMessage
from lockstep.engine.chat.prompt import prepare_chat
from lockstep.engine.chat.reasoning import THINK, ReasoningFormat
from lockstep.engine.chat.request import ChatRequest, NamedToolChoice, Tool
from lockstep.engine.chat.tools.formats import HERMES, LLAMA_3, MISTRAL, TOOL_CALL_FORMATS
from lockstep.engine.errors import RequestError
from lockstep.engine.request import Output, Request, SamplingParams, Token
from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.reply import Delta, Reply
from lockstep.engine.text.structured import StructuredOutputs
from lockstep.engine.text.tokenizer import Tokenizer
from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.json_file import JsonVocabulary
from support.grammars import allows, grammars_of
from support.models import sentencepiece_tokenizer

TAGS = {"properties": {"tags": {"type": "array", "uniqueItems": True}}, "required": ["tags"]}
NOW, BREW = Tool(name="now"), Tool(name="brew", parameters=TAGS)
NO = StructuredOutputs(choice=["No."])

each_format = pytest.mark.parametrize(
    "call_format", [HERMES, MISTRAL, LLAMA_3], ids=lambda each: each.marker
)


@cache
def tokenizer():
    backend = sentencepiece_tokenizer()
    backend.add_special_tokens([MISTRAL.marker, "[THINK]", "[/THINK]"])
    return Tokenizer(JsonVocabulary(backend), TokenizerConfig(), Conventions())


@cache
def chat_in(call_format):
    """Its template writes calls in `call_format`, and ends with the variable `ending`."""
    call = call_format.write([{"name": "sample", "arguments": {"a": 1}}])
    turn = "{{ m.reasoning_content }}{{ m.content }}{% if m.tool_calls %}" + call + "{% endif %}"
    source = "{{ tools | tojson }}{% for m in messages %}<s>" + turn + "{% endfor %}{{ ending }}"
    chat = ChatFormat(tokenizer(), source + "{# <think> #}")
    assert (chat.tools.is_native, chat.tools.call_format) == (True, call_format)
    return chat


def prepared(chat=None, ending="", **fields):
    fields.setdefault("messages", [ChatMessage(role="user", content="Tea?")])
    request = ChatRequest(chat_template_kwargs={"ending": ending}, **fields)
    compile_grammar = grammars_of(tokenizer()).compile
    return prepare_chat(request, chat or chat_in(HERMES), compile_grammar=compile_grammar)


def calling(*names, call_format=HERMES):
    return call_format.write([{"name": name, "arguments": {}} for name in names])


def parsed(prompt, pieces, finish_reason="stop"):
    """The reasoning, content, calls and finish reason of a reply that comes in these pieces."""
    parser, (*earlier, last) = prompt.parser(), pieces
    deltas = [parser.add(Delta(piece)) for piece in earlier]
    assert not any(delta.finish_reason for delta in deltas)
    deltas.append(parser.add(Delta(last, finish_reason=finish_reason)))
    calls = {}
    for call in (call for delta in deltas for call in delta.tool_calls):
        assert (call.name is None) == (call.index in calls)
        calls[call.index] = calls.get(call.index, call.name) + call.arguments
    reasoning = "".join(delta.reasoning for delta in deltas)
    content = "".join(delta.content for delta in deltas)
    return reasoning, content, list(calls.values()), deltas[-1].finish_reason


@pytest.mark.parametrize(
    ("ending", "reply", "reasoning", "content"),
    [
        ("", "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ("", "\n<think>\nHm.\n</think>\n\nYes.", "\nHm.\n", "Yes."),
        ("", "<think></think>", "", ""),
        ("", "<think>a < b </thin", "a < b </thin", ""),
        ("", "<think>A</think>B<think>C</think>", "A", "B<think>C</think>"),
        ("", "Write <think>A</think>", "", "Write <think>A</think>"),
        ("", " <thin", "", " <thin"),
        ("<think>\n", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("<think>\n", "Hm.", "Hm.", ""),
        ("<think>\n</think>\n", "Yes.</think>", "", "Yes.</think>"),
    ],
)
def test_reasoning_is_split_from_the_content_only_on_request(ending, reply, reasoning, content):
    apart, inline = (
        prepared(None, ending, separate_reasoning=True),
        prepared(None, ending, tools=[NOW]),
    )
    for pieces in ([reply], reply):
        assert parsed(apart, pieces) == (reasoning, content, [], "stop")
        assert parsed(inline, pieces) == ("", reply, [], "stop")


@cache
def prompt_with(call_format, is_open, has_tools, is_separate):
    fields = {"tools": [NOW] * has_tools, "separate_reasoning": is_separate}
    return prepared(chat_in(call_format), "<think>\n" * is_open, **fields)


SCRAPS = ["<think>", "</think>", "<thi", "</", "nk>", " ", "\n", " " * 9, "tea", "鬱", "{", "}"]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(
    call_format=st.sampled_from([HERMES, MISTRAL, LLAMA_3]),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    finish_reason=st.sampled_from(["stop", "length"]),
    data=st.data(),
)
def test_cutting_a_reply_anywhere_changes_nothing(call_format, switches, finish_reason, data):
    call = calling("now", call_format=call_format)
    text = st.lists(st.sampled_from([*SCRAPS, call, call[:-9]]), max_size=5).map("".join)
    tags = st.sampled_from(["<think>", ""]), st.sampled_from(["</think>", ""])
    reply = "".join(data.draw(st.tuples(tags[0], text, tags[1], text)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)))))
    pieces = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    prompt = prompt_with(call_format, *switches)
    whole = parsed(prompt, [reply], finish_reason)
    assert parsed(prompt, pieces, finish_reason) == whole
    assert parsed(prompt, [*reply, ""], finish_reason) == whole
    is_open, _, is_separate = switches
    if is_separate and is_open:
        assert whole[0] == reply.partition("</think>")[0]


def test_reasoning_streams_before_it_ends():
    parser = prepared(separate_reasoning=True).parser()
    deltas = [parser.add(Delta(text))[:2] for text in ("<thi", "nk>A", "B</", "think>C")]
    assert deltas == [("", ""), ("A", ""), ("B", ""), ("", "C")]


@pytest.mark.parametrize("fields", [{}, {"tools": [NOW], "tool_choice": "none"}], ids=str)
def test_with_nothing_to_parse_no_text_is_held_back(fields):
    parser, pieces = prepared(**fields).parser(), [" ", "<thi", "nk></think>", *calling("now")]
    assert [parser.add(Delta(piece)).content for piece in pieces] == pieces


@pytest.mark.parametrize("is_open", [False, True])
@each_format
def test_a_call_that_is_drafted_in_reasoning_is_no_call(call_format, is_open):
    call = calling("now", call_format=call_format)
    reasoning = "\n<think>" * (not is_open) + f"{call} No.</think>"
    inline, apart = (prompt_with(call_format, is_open, True, each) for each in (False, True))
    for pieces in ([reasoning + call], reasoning + call):
        assert parsed(inline, pieces) == ("", reasoning, ["now{}"], "tool_calls")
        assert parsed(apart, pieces) == (f"{call} No.", "", ["now{}"], "tool_calls")
    assert parsed(inline, [reasoning[:-3]], "length") == ("", reasoning[:-3], [], "length")


@pytest.mark.parametrize(
    ("ending", "fields", "calls"),
    [
        ("<think>\n", {}, []),
        ("<think>\n</think>\n", {}, ["now{}"]),
        ("<think>\n", {"tool_choice": "required"}, ["now{}"]),
        ("<think>\n", {"tool_choice": "required", "separate_reasoning": True}, []),
        ("<think>\n", {"structured_output": NO}, ["now{}"]),
    ],
)
def test_a_structured_reply_goes_on_with_open_reasoning_only_if_that_is_kept_apart(
    ending, fields, calls
):
    assert parsed(prepared(None, ending, tools=[NOW], **fields), [calling("now")])[2] == calls


def test_a_reply_ends_with_tool_calls_only_if_it_stops_after_a_whole_call():
    prompt, call = prepared(tools=[NOW], tool_choice=NamedToolChoice("now")), calling("now")
    assert parsed(prompt, [call])[3] == "tool_calls"
    assert parsed(prompt, [call], "length")[3] == "length"
    assert parsed(prompt, [call.partition("}")[0]]) == ("", "", ["now{"], "stop")


@pytest.mark.parametrize("call_format", TOOL_CALL_FORMATS, ids=lambda each: each.opening)
def test_a_forced_call_leaves_no_markup_wherever_it_ends(call_format):
    prompt = prepared(chat_in(call_format), tools=[NOW], tool_choice="required")
    reply = calling("now", "now", call_format=call_format)
    assert {parsed(prompt, reply[:end])[1] for end in range(1, len(reply))} == {""}


def test_markup_of_control_tokens_is_parsed_while_other_control_tokens_stay_hidden():
    chat = copy(chat_in(MISTRAL))
    chat.reasoning = ReasoningFormat("[THINK]", "[/THINK]")
    prompt = prepared(chat, tools=[NOW], parallel_tool_calls=False, separate_reasoning=True)
    said = "<s>[THINK]Hm[/THINK]Yes" + calling("now", "now", call_format=MISTRAL)
    reply = Reply(tokenizer(), Request(prompt.token_ids, prompt.constrain(SamplingParams())))
    text = reply.add(Output("", list(map(Token, tokenizer().encode(said))))).text
    reasoning, content, calls, _ = parsed(prompt, [text])
    assert (reasoning.strip(), content.strip(), calls) == ("Hm", "Yes", ["now{}"])


def test_earlier_reasoning_and_the_listed_tools_reach_the_template():
    turns = [("user", "A", None), ("assistant", "C", "B"), ("user", "D", None)]
    messages = [ChatMessage(role=role, content=text, reasoning=why) for role, text, why in turns]

    def text(**fields):
        return decode(tokenizer(), prepared(messages=messages, **fields).token_ids, frozenset())

    assert text(tools=[NOW], tool_choice="none") == text() == "null<s> A<s> BC<s> D"
    assert text(tools=[NOW]).startswith('[{"type": "function", "function": {"name": "now"}}]')


@pytest.mark.parametrize(
    ("fields", "allowed"),
    [
        ({"tools": [NOW], "tool_choice": "required"}, "one two"),
        ({"tools": [NOW], "tool_choice": "required", "parallel_tool_calls": False}, "one"),
        ({"tools": [NOW, BREW], "tool_choice": NamedToolChoice("now")}, "one"),
        ({"tools": [Tool(name="now", strict=True), BREW]}, "one two no text"),
        (
            {"tools": [NOW, Tool(name="brew", parameters={"$ref": "#/absent"})]},
            "one two loose no text",
        ),
        ({"tools": [NOW], "structured_output": NO}, "one two no"),
        ({"tools": [NOW], "structured_output": NO, "tool_choice": "none"}, "no"),
    ],
)
def test_the_grammar_follows_the_tool_choice_and_the_structure(fields, allowed):
    replies = {"one": calling("now"), "two": calling("now", "now"), "loose": calling("brew")}
    replies |= {"no": "No.", "text": "Hello"}
    grammar = prepared(**fields).constrain(SamplingParams()).grammar
    fitting = [name for name, reply in replies.items() if allows(tokenizer(), grammar, reply)]
    assert fitting == allowed.split()


@pytest.mark.parametrize(
    ("ending", "allowed"),
    [("", "direct whole"), ("<think>\n", "rest whole"), ("</think>", "direct")],
)
def test_a_structure_starts_when_reasoning_ends(ending, allowed):
    replies = {"direct": "No.", "rest": "Hm.</think>\n\nNo.", "whole": "<think>Hm.</think>No."}
    replies |= {"free": "<think>Hm.</think>Yes."}
    grammar = prepared(None, ending, structured_output=NO, separate_reasoning=True).grammar
    assert [it for it in replies if allows(tokenizer(), grammar, replies[it])] == allowed.split()


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("tags", [THINK, ReasoningFormat("[THINK]", "[/THINK]")], ids=str)
def test_reasoning_must_end_within_its_budget(tags, is_open):
    chat = copy(chat_in(HERMES))
    chat.reasoning = tags
    fields = {"separate_reasoning": True, "thinking_token_budget": 20}
    grammar = prepared(chat, tags.start * is_open, **fields).grammar

    def fits(tokens):
        reply = tags.start * (not is_open) + "m" * tokens + tags.end + "Yes" * 20
        return allows(tokenizer(), grammar, reply)

    assert [fits(tokens) for tokens in (0, 9, 20, 22, 90)] == [True, True, True, False, False]


def test_a_prompt_adds_to_the_caller_s_settings():
    params = SamplingParams(stop=["."], grammar='start: "a"')
    assert prepared(tools=[NOW]).constrain(params) == params
    falcon = ChatFormat.built_in(tokenizer(), "falcon")
    assert prepared(falcon).constrain(params).stop == [".", "\nUser"]


def test_keywords_that_are_not_enforced_are_listed():
    prompt = prepared(tools=[NOW, BREW], tool_choice="required")
    assert prompt.unenforced == ["brew#/properties/tags/uniqueItems"]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"tools": [NOW, NOW], "tool_choice": "none"}, "tools"),
        ({"tools": [Tool(name="brew", parameters=TAGS, strict=True)]}, "tools"),
        ({"tools": [NOW], "tool_choice": NamedToolChoice("brew")}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [NOW], "structured_output": StructuredOutputs(regex="(")}, "grammar"),
        ({"tools": [NOW], "structured_output": NO}, "grammar"),  # Llama 3's calls are bare JSON
        ({"add_generation_prompt": True, "continue_final_message": True}, "continue_final_message"),
    ],
)
def test_a_refusal_names_its_field(fields, field):
    with pytest.raises(RequestError, match=f"^{field}") as refusal:
        prepared(chat_in(LLAMA_3), **fields)
    assert refusal.value.field == field

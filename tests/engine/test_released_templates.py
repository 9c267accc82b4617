"""Each format against the templates that its models come with, as TRL collects them."""

import json
import random
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from lockstep.engine.chat.format import ChatFormat, ChatOptions
from lockstep.engine.chat.messages import ChatMessage
from lockstep.engine.chat.prompt import prepare_chat
from lockstep.engine.chat.request import ChatRequest, Tool
from lockstep.engine.chat.tools.formats import HERMES, TOOL_CALL_PARSERS
from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.reply import Delta
from lockstep.engine.text.tokenizer import Tokenizer
from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.json_file import JsonVocabulary
from support.grammars import allows, grammars_of
from support.models import sentencepiece_tokenizer

TRL = find_spec("trl")
pytestmark = pytest.mark.skipif(not TRL, reason="needs `pip install --no-deps trl`")

# A template's parser, what ends its turn, and whether it writes reasoning again.
TEMPLATES = {
    "qwen3": ("hermes", "<|im_end|>", True),
    "qwen3_coder": ("qwen3_coder", "<|im_end|>", False),
    "qwen3_8": ("qwen3_coder", "<|im_end|>", True),
    "nemotron_3_nano": ("qwen3_coder", "\n<|im_end|>", True),
    "llama3_1": ("llama3_json", "<|eot_id|>", False),
    "glm4moe": ("glm45", "<|observation|>", True),
    "glm4_7": ("glm47", "<|observation|>", True),
    "deepseekv3": ("deepseek_v3", "<｜end▁of▁sentence｜>", False),
    "deepseekv3_v6": ("deepseek_v31", "<｜end▁of▁sentence｜>", False),
    "deepseekv4_1_flash": ("deepseek_v4", "<｜end▁of▁sentence｜>", True),
    "mistral_medium_3_5": ("mistral", "</s>", True),
    "gemma4": ("gemma4", "<|tool_response>", True),
    "gptoss": ("openai", "<|call|>", True),
    "lfm2_2_5_v3": ("lfm2", "<|im_end|>", True),
    "olmo3_instruct": ("olmo3", "<|im_end|>", False),
}
ARGUMENTS = {"code": 'if a < b:\n  say("}")', "count": 7, "id": "7", "more": [1.5, "x"], "on": True}
TYPES = {"code": "string", "count": "integer", "id": "string", "more": "array", "on": "boolean"}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
RUN = Tool(name="run", description="Runs.", parameters={"type": "object", "properties": PROPERTIES})
QUESTION = {"role": "user", "content": "Go on."}
CONTROLS = "<|channel|> <|message|> <|start|> <|end|> [THINK] [/THINK] [TOOL_CALLS] [ARGS] ｜DSML｜"


@cache
def tokenizer():
    backend = sentencepiece_tokenizer()
    backend.add_special_tokens([*CONTROLS.split(), "<|channel>", "<channel|>", '<|"|>'])
    named = TokenizerConfig(bos_token="<s>", eos_token="</s>")
    return Tokenizer(JsonVocabulary(backend), named, Conventions())


def source_of(name):
    return (Path(TRL.origin).with_name("chat_templates") / f"{name}.jinja").read_text()


@cache
def chat_of(name, **options):
    return ChatFormat(tokenizer(), source_of(name), options=ChatOptions(**options))


def prepared(name, messages=(QUESTION,), **fields):
    messages = [ChatMessage(**each) for each in messages]
    request = ChatRequest(messages=messages, separate_reasoning=True, **fields)
    return prepare_chat(request, chat_of(name), compile_grammar=grammars_of(tokenizer()).compile)


def text_of(prompt):
    return decode(tokenizer(), prompt.token_ids, frozenset())


def parsed(prompt, reply, seed):
    rng, parser = random.Random(seed), prompt.parser()
    cuts = sorted(rng.sample(range(len(reply)), rng.choice([0, 5, len(reply)])))
    pieces = [reply[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    deltas = [parser.add(Delta(it)) for it in pieces] + [parser.add(Delta(finish_reason="stop"))]
    calls = [call for delta in deltas for call in delta.tool_calls]
    return (
        "".join(delta.reasoning for delta in deltas).strip(),
        "".join(delta.content for delta in deltas),
        [call.name for call in calls if call.name],
        json.loads("".join(call.arguments for call in calls) or "null"),
        deltas[-1].finish_reason,
    )


def turn_with_a_call(arguments):
    call = {"id": "a" * 9, "type": "function", "function": {"name": "run", "arguments": arguments}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    answer |= {"reasoning_content": "Hm, yes.", "thinking": "Hm, yes."}
    return [QUESTION, answer, {"role": "tool", "content": "Done.", "tool_call_id": "a" * 9}]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_that_the_template_renders_is_parsed_back_in_any_chunks(name):
    parser, end, reasons = TEMPLATES[name]
    chat, prompt = chat_of(name), prepared(name, tools=[RUN], reasoning_effort="high")
    assert chat.tools.call_format in TOOL_CALL_PARSERS[parser]
    assert "Runs." in text_of(prompt)
    arguments = json.dumps(ARGUMENTS) if name.startswith("deepseekv3") else ARGUMENTS
    (whole,), _ = render_jinja_template(
        [turn_with_a_call(arguments)],
        tools=[RUN.for_template()],
        chat_template=source_of(name),
        eos_token="</s>",
    )
    turn = whole.rpartition("Go on.")[2]
    start = turn.index(chat.reasoning.start if reasons else chat.tools.call_format.opening or '{"')
    reply = turn[start : turn.index(end, start)]
    reply = reply.removeprefix(chat.reasoning.start * prompt.is_reasoning_open)
    if prompt.is_reasoning_open and not reasons:
        reply = chat.reasoning.end + reply
    for seed in range(8):
        expected = "Hm, yes." * reasons, "", ["run"], ARGUMENTS, "tool_calls"
        assert parsed(prompt, reply, seed) == expected
    is_as_generated = not chat.tools.call_format.other_head
    assert allows(tokenizer(), prompt.grammar, reply) == is_as_generated

    replayed = text_of(prepared(name, turn_with_a_call(json.dumps(ARGUMENTS)), tools=[RUN]))
    assert ("Hm, yes." in replayed, "<tool_call>\n{" in replayed) == (reasons, parser == "hermes")


def test_harmony_s_messages_are_told_apart():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    answer = "<|channel|>final<|message|>Yes."
    call = "<|channel|>commentary to=functions.run <|constrain|>json<|message|>{}"
    plain, with_tools = prepared("gptoss"), prepared("gptoss", tools=[RUN])
    for seed in range(8):
        assert parsed(plain, thought + answer, seed) == ("Hm.", "Yes.", [], None, "stop")
        assert parsed(with_tools, answer, seed) == ("", "Yes.", [], None, "stop")
        assert parsed(with_tools, thought + call, seed) == ("Hm.", "", ["run"], {}, "tool_calls")
    for reply in (answer, call, thought + answer, thought + call):
        assert allows(tokenizer(), with_tools.grammar, reply)


@pytest.mark.parametrize(
    ("name", "effort", "shown", "is_open"),
    [
        ("qwen3", "none", "</think>", False),
        ("qwen3_8", "high", "xhigh", True),
        ("qwen3_8", "none", "</think>", False),
        ("mistral_medium_3_5", "low", '"high"', False),
        ("mistral_medium_3_5", "none", '"none"', False),
        ("gptoss", "none", "Reasoning: low", False),
        ("deepseekv3_v6", "low", "<think>", True),
    ],
)
def test_an_effort_reaches_the_template_as_a_level_that_it_takes(name, effort, shown, is_open):
    prompt = prepared(name, reasoning_effort=effort)
    assert (shown in text_of(prompt), prompt.is_reasoning_open) == (True, is_open)


def test_named_parsers_override_the_template_s():
    assert (chat_of("qwen2_5").reasons, chat_of("qwen3").reasons) == (False, True)
    assert chat_of("qwen2_5", reasoning_parser="qwen3").reasons
    assert not chat_of("qwen3", reasoning_parser="none").reasons
    assert chat_of("qwen3_coder", tool_call_parser="hermes").tools.call_format == HERMES


def test_gpt_oss_is_told_which_tool_each_result_is_from():
    calls = [{"id": name, "function": {"name": name}} for name in ("one", "two")]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in ("two", "one")]
    text = text_of(
        prepared("gptoss", [QUESTION, {"role": "assistant", "tool_calls": calls}, *results])
    )
    assert re.findall(r'functions.(\w+) to=assistant.*?"(\w+)"', text) == [
        ("one", "one"),
        ("two", "two"),
    ]

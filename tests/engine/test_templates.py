"""Which template a checkpoint gets, and that any conversation reaches it whole."""

import json
import os
import random
import re
from pathlib import Path

import pytest
from transformers import TokenizersBackend

from lockstep.engine.chat.built_in import format_names, format_source
from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.messages import ChatMessage
from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.tokenizer import Tokenizer
from support.models import TINY_TEMPLATE, sentencepiece_tokenizer, tokenizer_in

RELEASED = Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset"), "model-configs", "lines")

PARTS = (
    "{% for m in messages %}<s>{{ m.role }}: "
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"
    "{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages %}"
    "{{ raise_exception('turns must alternate') if m.role != loop.cycle('user', 'assistant') }}"
    "<s>{{ m.content }}{% endfor %}"
)
# As Mistral's: calls stand outside the turns and hide their text, and the system's text goes only
# with a last message of the user's.
CALLS_OR_TEXT = """{{ tools | tojson }}{% set system = messages[0].role == 'system' %}
{%- for m in messages[system | int:] if m.role != 'tool' and 'tool_calls' not in m %}
{{- raise_exception('turns must alternate') if m.role != loop.cycle('user', 'assistant') }}
{%- endfor %}
{%- for m in messages[system | int:] %}<s>
{%- if 'tool_calls' in m %}[TOOL_CALLS] [
{%- for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}]
{%- else %}{{ messages[0].content if system and loop.last and m.role == 'user' }}{{ m.content }}
{%- endif %}{% endfor %}"""
SOURCES = {
    "parts": PARTS,
    "first part": "{% for m in messages %}<s>{{ m.content[0]['text'] + ' ' }}{% endfor %}",
    "alternating": ALTERNATING,
    "calls or text": CALLS_OR_TEXT,
    "no system": "{% for m in messages if m.role != 'system' %}<s>{{ m.content }}{% endfor %}",
    "tiny": TINY_TEMPLATE,
    **{name: format_source(name) for name in format_names() if name != "baichuan"},
    **{path.stem: path.read_text("utf-8") for path in sorted(RELEASED.glob("*.jinja"))},
}
TOOLS = [{"type": "function", "function": {"name": "brew"}}]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return tokenizer_in(tiny_model)


def prompt(chat, tokenizer, messages, **options):
    return decode(tokenizer, chat.encode(messages, **options), frozenset())


def said(*roles):
    return [{"role": role, "content": text} for role, text in zip(roles, "ABCDE", strict=False)]


def random_conversation(draw):
    """Any order that OpenAI takes. Each text is numbered, and quotes a control token."""
    numbers = iter(range(100))

    def text():
        return f"text{next(numbers)}.</s>"

    messages = []
    for kind in draw.choices(["system", "user", "user", "assistant", "empty", "calls"], k=5):
        if kind == "calls":
            content, ids = draw.choice([None, text()]), ["a", "b"][: draw.randint(1, 2)]
            calls = [
                {"id": each, "function": {"name": "brew", "arguments": json.dumps({"k": text()})}}
                for each in ids
            ]
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            messages += ({"role": "tool", "tool_call_id": each, "content": text()} for each in ids)
        elif kind == "empty":
            messages.append({"role": "assistant", "content": None})
        else:
            messages.append({"role": kind, "content": text()})
    return [ChatMessage(**message).for_template() for message in messages]


@pytest.mark.parametrize("name", SOURCES)
def test_every_text_of_any_conversation_reaches_the_prompt_as_text(tokenizer, name):
    chat, draw = ChatFormat(tokenizer, SOURCES[name]), random.Random(0)
    for _ in range(25):
        messages = random_conversation(draw)
        tokens = chat.encode(messages, tools=draw.choice([None, TOOLS]))
        shown = decode(tokenizer, tokens, tokenizer.control_ids)
        texts = re.findall(r"text\d+\.</s>", json.dumps(messages))
        assert [text for text in texts if text not in shown] == [], messages


def test_a_template_that_reads_parts_gets_the_ids_that_transformers_gives(tokenizer, tiny_model):
    messages = said("system", "user", "assistant", "user")
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    theirs = TokenizersBackend.from_pretrained(tiny_model)
    expected = theirs.apply_chat_template(parts, chat_template=PARTS)["input_ids"]
    assert ChatFormat(tokenizer, PARTS).encode(messages) == expected


def test_each_role_gets_the_form_that_the_template_reads(tokenizer):
    source = (
        "{% for m in messages %}"
        "{{ m.content if m.role == 'system' else m.content[0].text }};{% endfor %}"
    )
    assert prompt(ChatFormat(tokenizer, source), tokenizer, said("system", "user")) == "A;B;"


def test_turns_are_joined_only_for_a_template_that_needs_it(tokenizer):
    call = {"id": "a", "type": "function", "function": {"name": "brew", "arguments": {}}}
    messages = said("user", "assistant", "tool", "user")
    messages[1] |= {"tool_calls": [call]}
    joined = prompt(ChatFormat(tokenizer, ALTERNATING), tokenizer, messages)
    assert joined.endswith("<s> <tool_response>\nC\n</tool_response>\n\nD")
    apart = prompt(ChatFormat(tokenizer, TINY_TEMPLATE), tokenizer, messages)
    assert apart.endswith("</tool_response> [/INST][INST] D [/INST]")


def test_an_empty_reply_is_left_out_for_a_template_that_refuses_it(tokenizer):
    source = "{% for m in messages %}{{ m.content or raise_exception('empty') }};{% endfor %}"
    messages = said("user", "assistant", "user")
    messages[1]["content"] = ""
    assert prompt(ChatFormat(tokenizer, source), tokenizer, messages) == "A\n\nC;"


def test_a_prompt_that_would_lose_a_message_is_refused(tokenizer):
    chat = ChatFormat(tokenizer, "{{ messages[-1].content }}")
    assert prompt(chat, tokenizer, said("system", "user")) == "A\n\nB"
    with pytest.raises(RequestError, match="leaves out a message whose role is user"):
        chat.encode(said("user", "assistant", "user"))


TOOL_USE = (
    "{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize("in_files", [False, True])
def test_the_tool_use_template_is_used_as_transformers_uses_it(tiny_model, tmp_path, in_files):
    theirs = TokenizersBackend.from_pretrained(tiny_model)
    theirs.chat_template = {"default": TINY_TEMPLATE, "tool_use": TOOL_USE}
    theirs.save_pretrained(tmp_path, save_jinja_files=in_files)
    assert (tmp_path / "chat_template.jinja").exists() == in_files
    chat = ChatFormat.load(tmp_path, tokenizer_in(tmp_path), None)
    described = [{"type": "function", "function": {"name": "brew", "description": ""}}]
    for sent, tools in ((None, None), (described, described), (TOOLS, described)):
        expected = theirs.apply_chat_template(said("user"), tools=tools)["input_ids"]
        assert chat.encode(said("user"), tools=sent) == expected


def format_in(folder, family=None, markers=(), override=None, **config):
    folder.mkdir(parents=True)
    backend = sentencepiece_tokenizer()
    backend.add_special_tokens(list(markers))
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer.load(folder / "tokenizer.json", Conventions(chat_format=family))
    chat = ChatFormat.load(folder, tokenizer, override)
    return chat and chat.name


@pytest.mark.parametrize(
    ("folder", "family", "name"),
    [
        ("CodeLlama-7b-hf", None, None),
        ("CodeLlama-7b-Instruct-hf", None, "llama2"),
        ("chatbots/llama-2-7b", None, None),
        ("models--meta-llama--Llama-2-7b-chat-hf/snapshots/f5db02", None, "llama2"),
        ("models--openchat--Llama-2-7b-hf/snapshots/f5db02", None, None),
        ("models--meta-llama--Llama-2-7b-chat/snapshots/f5db02/original", None, "llama2"),
        ("Mistral-7B-v0.1", "mistral", None),
        ("Mistral-7B-Instruct-v0.1", "mistral", "mistral"),
        ("gemma-2b", "gemma", None),
        ("gemma-2b-it", "gemma", "gemma"),
        ("falcon-7b", "falcon", None),
        ("Baichuan2-7B-Base", "baichuan", None),
        ("weights", "falcon", "falcon"),
    ],
)
def test_a_base_model_has_no_chat_format(tmp_path, folder, family, name):
    assert format_in(tmp_path / folder, family) == name


def test_a_config_can_show_that_a_model_is_tuned(tmp_path):
    assert format_in(tmp_path / "a", _name_or_path="meta-llama/Llama-2-7b-chat-hf") == "llama2"
    markers = ("<|im_start|>", "<|im_end|>")
    turn_end = sentencepiece_tokenizer().get_vocab_size() + 1
    assert format_in(tmp_path / "b", markers=markers, eos_token_id=2) is None
    assert format_in(tmp_path / "c", markers=markers, eos_token_id=[2, turn_end]) == "chatml"


def test_the_operator_may_name_a_built_in_format(tmp_path):
    assert format_in(tmp_path / "a", override=Path("llama2")) == "llama2"
    with pytest.raises(StartupError, match="which this tokenizer lacks"):
        format_in(tmp_path / "b", override=Path("chatml"))

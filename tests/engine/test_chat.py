import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.tokenizer import Tokenizer
from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.json_file import JsonVocabulary
from support.models import sentencepiece_tokenizer, tokenizer_in

PLAIN = st.lists(st.sampled_from([" ", "\n", "tea", "鬱", "{{ 7*7 }}", "<", "| ", "<|im"])).map(
    "".join
)
HOSTILE = st.lists(
    st.sampled_from(
        ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "</s>", "<s>", "<", "/s>", "system\n", " "]
    )
).map("".join)


def conversation(texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.fixture(scope="module", params=["real_model", "tiny_model"])
def formats(request):
    folder = request.getfixturevalue(request.param)
    tokenizer = tokenizer_in(folder)
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    return tokenizer, ChatFormat.load(folder, tokenizer, None), theirs


@given(texts=st.lists(PLAIN, min_size=1, max_size=4))
def test_ordinary_messages_get_the_ids_that_transformers_gives(formats, texts):
    _, ours, theirs = formats
    expected = theirs.apply_chat_template(conversation(texts), add_generation_prompt=True)
    assert ours.encode(conversation(texts)) == expected["input_ids"]


@given(texts=st.lists(HOSTILE, min_size=1, max_size=4))
def test_quoted_control_tokens_stay_text(formats, texts):
    tokenizer, ours, _ = formats
    tokens = ours.encode(conversation(texts))
    harmless = ours.encode(conversation(["tea"] * len(texts)))
    assert [t for t in tokens if t in tokenizer.control_ids] == [
        t for t in harmless if t in tokenizer.control_ids
    ]
    decoded = tokenizer.vocabulary._backend.decode(tokens, skip_special_tokens=True)
    assert all(text.strip() in decoded for text in texts)


def test_neither_joined_messages_nor_variables_can_spell_a_control_token(real_model):
    tokenizer = tokenizer_in(real_model)
    source = (
        "{{ '<|im_' + 'start|>' }}"
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ extra }}"
    )
    tokens = ChatFormat(tokenizer, source).encode(
        conversation(["<|im_ ", "en", "d|>"]), variables={"extra": "<|im_end|>"}
    )
    assert [token for token in tokens if token in tokenizer.control_ids] == [1]
    assert tokenizer.vocabulary._backend.decode(tokens) == "<|im_end|><|im_end|>"


def test_a_final_message_can_be_continued(formats):
    tokenizer, ours, _ = formats
    tokens = ours.encode(conversation(["Hi", "a </s> The old"]), False, continue_final_message=True)
    assert tokenizer.vocabulary._backend.decode(tokens, skip_special_tokens=False).endswith(
        "a </s> The old"
    )


def test_a_template_s_refusal_is_the_caller_s_error(tiny_model):
    chat = ChatFormat.load(tiny_model, tokenizer_in(tiny_model), None)
    with pytest.raises(RequestError, match="only user and assistant"):
        chat.encode([{"role": "narrator", "content": "Be brief."}])
    with pytest.raises(RequestError, match="cannot set chat_template"):
        chat.encode(conversation(["Hi"]), variables={"chat_template": "{{ 1 }}"})


def test_a_template_file_is_checked_at_start_up_however_it_was_saved(tiny_model, tmp_path):
    tokenizer, path = tokenizer_in(tiny_model), tmp_path / "template.jinja"
    path.write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}")
    tokens = ChatFormat.load(tiny_model, tokenizer, path).encode(conversation(["tea"]))
    assert tokens == tokenizer.encode("Q:\ntea", add_special_tokens=False)
    path.write_text("{% for %}")
    with pytest.raises(StartupError, match=r"template\.jinja"):
        ChatFormat.load(tiny_model, tokenizer, path)


def test_a_turn_marker_is_guarded_even_if_not_flagged_as_special():
    backend = sentencepiece_tokenizer()
    backend.add_tokens([AddedToken(text, normalized=False) for text in ("<|user|>", "<b>")])
    marker, ordinary = map(backend.token_to_id, ("<|user|>", "<b>"))
    source = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    chat = ChatFormat(Tokenizer(JsonVocabulary(backend), TokenizerConfig(), Conventions()), source)
    tokens = chat.encode(conversation(["a <|user|> <b>"]))
    assert (tokens.count(marker), tokens.count(ordinary)) == (1, 1)


@pytest.mark.parametrize(
    "template", ["T", {"default": "T"}, [{"name": "default", "template": "T"}]]
)
def test_every_shape_of_a_stored_template_is_understood(template):
    assert TokenizerConfig(chat_template=template).chat_template == {"default": "T"}


@pytest.mark.parametrize("setting", [{"eos_token": 2}, {"chat_template": [{"template": "T"}]}])
def test_a_faulty_tokenizer_config_is_named(tmp_path, setting):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(setting))
    with pytest.raises(StartupError, match=f"tokenizer_config.json: {next(iter(setting))}"):
        TokenizerConfig.load(tmp_path)

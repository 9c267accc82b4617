"""Ids and decoding, against transformers, for folders as publishers and fine-tuners leave them."""

import base64
import codecs
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, TokenizersBackend
from transformers.utils import sentencepiece_model_pb2_new

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.checkpoint.locate import locate_tokenizer
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import StartupError
from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.tokenizer import Tokenizer
from support.models import edit_json, library_tokenizer_in, sentencepiece_tokenizer, tokenizer_in
from support.vocabularies import sentencepiece_model, tiktoken_ranks

DATA = Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset"), "tokenizers")
released = pytest.mark.skipif(not DATA.is_dir(), reason="LOCKSTEP_TEST_DATA names no folder")

SCRAPS = [
    *(" ", "  ", "    ", "\n", "\r\n", "\t", "the", " bridge", "Hi", "I'll", "user", "def f(x):"),
    *("7", "2024", "3.14", "die Tür", "café", "请作一首诗", "鬱蒼", "привет", "🦜", "<", ">", "|"),
]
SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}


def random_texts(*more):
    draw = random.Random(0)
    scraps = [*SCRAPS, *more * 3]
    return ["".join(draw.choices(scraps, k=draw.randint(0, 12))) for _ in range(200)]


def assert_alike(ours, theirs, *more):
    for text in random_texts(*more):
        tokens = theirs.encode(text)
        assert ours.encode(text, add_special_tokens=True) == tokens, repr(text)
        assert decode(ours, tokens, frozenset()) == theirs.decode(tokens), repr(text)


def write_config(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def load(path):
    return Tokenizer.load(path, Conventions())


@pytest.fixture
def smol(real_model, tmp_path):
    """A copy of the real model's tokenizer."""
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        shutil.copyfile(real_model / f"{name}.json", tmp_path / f"{name}.json")
    return tmp_path


@pytest.fixture
def smol_as_vocab(smol):
    library_tokenizer_in(smol).model.save(str(smol))
    (smol / "tokenizer.json").unlink()
    return smol


@pytest.fixture
def converted(monkeypatch):
    """transformers' conversion of a SentencePiece file, with a schema that any protobuf loads."""
    monkeypatch.setattr(
        sentencepiece, "sentencepiece_model_pb2", sentencepiece_model_pb2_new, raising=False
    )
    return TokenizersBackend.from_pretrained


def test_a_tokenizer_json_keeps_the_rules_that_its_model_was_trained_with(real_model):
    theirs = TokenizersBackend.from_pretrained(real_model)
    assert_alike(tokenizer_in(real_model), theirs, "<|im_end|>")


def test_tokens_that_only_the_config_adds_are_tokens(smol):
    added = json.loads((smol / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    added |= {"49152": {"content": "<cite>"}, "49153": {"content": "<|end|>", "special": True}}
    edit_json(smol / "tokenizer_config.json", added_tokens_decoder=added, pad_token="[PAD]")
    ours = tokenizer_in(smol)
    assert ours.encode("<cite><|end|>[PAD]") == [49152, 49153, 49154]
    assert ours.control_ids & {49152, 49153, 49154} == {49153, 49154}
    assert_alike(ours, TokenizersBackend.from_pretrained(smol), "<cite>", "<|end|>", "[PAD]")


@pytest.mark.parametrize("words", [["ü", "é", "Ġa Ġ"], ["Tür", "naïveté", "привет"]], ids=str)
def test_an_added_word_is_decoded_as_itself(smol, words):
    backend = library_tokenizer_in(smol)
    backend.add_tokens(words)
    backend.save(str(smol / "tokenizer.json"))
    ours = tokenizer_in(smol)
    for word in words:
        tokens = ours.encode(text := f"die T{word}r")
        assert backend.token_to_id(word) in tokens
        assert decode(ours, tokens, frozenset()) == text


@pytest.mark.parametrize(
    "settings",
    [{"legacy": False}, {"add_prefix_space": False}, {"legacy": False, "add_prefix_space": True}],
    ids=str,
)
def test_a_llama_config_decides_the_first_spaces_of_a_tokenizer_json(tmp_path, settings):
    sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write_config(tmp_path, tokenizer_class="LlamaTokenizer", **SETTINGS, **settings)
    assert_alike(tokenizer_in(tmp_path), AutoTokenizer.from_pretrained(tmp_path), "</s>")


def test_a_byte_level_file_that_names_llama_s_class_keeps_its_spaces(smol):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "legacy": False, "add_prefix_space": True}
    edit_json(smol / "tokenizer_config.json", **settings)
    assert_alike(tokenizer_in(smol), AutoTokenizer.from_pretrained(smol))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("llama", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer"), ("qwen3", None)],
)
def test_a_vocab_json_loads_with_its_merges(smol_as_vocab, model_type, name):
    edit_json(smol_as_vocab / "config.json", model_type=model_type)
    edit_json(smol_as_vocab / "tokenizer_config.json", tokenizer_class=name)
    theirs = AutoTokenizer.from_pretrained(smol_as_vocab)
    assert_alike(load(smol_as_vocab / "vocab.json"), theirs, "<|im_end|>")


def test_files_load_however_they_were_saved_and_no_code_is_run(smol_as_vocab):
    folder = smol_as_vocab
    theirs = AutoTokenizer.from_pretrained(folder)
    (folder / "own.py").write_text("raise SystemExit")
    code = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    edit_json(folder / "tokenizer_config.json", **code)
    for path in (folder / name for name in ("vocab.json", "merges.txt", "tokenizer_config.json")):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert_alike(load(folder / "vocab.json"), theirs)


def test_a_checkpoint_needs_no_tokenizer_json(smol_as_vocab, real_model):
    text = "Here is how to make tea:<|im_end|>"
    tokens = Checkpoint.open(smol_as_vocab).tokenizer.encode(text)
    assert tokens == tokenizer_in(real_model).encode(text)


def test_a_vocab_json_that_cannot_be_used_is_refused_with_the_cause(smol_as_vocab):
    edit_json(smol_as_vocab / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    with pytest.raises(StartupError, match="LlamaTokenizer, does not read"):
        load(smol_as_vocab / "vocab.json")
    (smol_as_vocab / "merges.txt").unlink()
    with pytest.raises(StartupError, match=r"merges\.txt is missing"):
        load(smol_as_vocab / "vocab.json")


def test_building_a_tokenizer_imports_no_pytorch(smol_as_vocab):
    script = (
        "import pathlib, sys; from lockstep.engine.text.tokenizer import Conventions, Tokenizer;"
        "Tokenizer.load(pathlib.Path(sys.argv[1]), Conventions()); sys.exit('torch' in sys.modules)"
    )
    command = [sys.executable, "-P", "-c", script, smol_as_vocab / "vocab.json"]
    assert subprocess.run(command).returncode == 0


@released
@pytest.mark.parametrize(
    ("name", "legacy"),
    [("llama2", True), ("llama2", False), ("chatglm3", True), ("internlm", True)],
)
def test_a_released_sentencepiece_file(name, legacy, converted, tmp_path):
    shutil.copyfile(DATA / name / "tokenizer.model", tmp_path / "tokenizer.model")
    write_config(tmp_path, legacy=legacy, **SETTINGS)
    ours = load(tmp_path / "tokenizer.model")
    assert_alike(ours, converted(tmp_path), "</s>")
    if (name, legacy) == ("llama2", False):
        assert ours.encode("Hi</s>user\nHi") == [1, 6324, 2, 1792, 13, 18567]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_fine_tune_s_sentencepiece_settings(legacy, converted, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    added = {
        360: {"content": "<|end|>", "special": True, "rstrip": True},
        361: {"content": "<cite>", "lstrip": True, "normalized": False},
    }
    settings = {"added_tokens_decoder": added, "pad_token": "[PAD]", "add_eos_token": True}
    write_config(tmp_path, legacy=legacy, **SETTINGS, **settings)
    ours, theirs = load(tmp_path / "tokenizer.model"), converted(tmp_path)
    assert_alike(ours, theirs, "<|end|>", "<cite>", "[PAD]")

    source = "{% for m in messages %}<s>{{ m.content }}<|end|>\n{% endfor %}"
    messages = [{"role": "user", "content": "the <cite> bridge"}] * 2
    expected = theirs.apply_chat_template(messages, chat_template=source)["input_ids"]
    assert ChatFormat(ours, source).encode(messages) == expected


def test_a_config_can_turn_off_a_sentencepiece_file_s_first_space(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    write_config(tmp_path, add_prefix_space=False)
    ours = load(tmp_path / "tokenizer.model")
    for text in ("the bridge", " the bridge"):
        tokens = ours.encode(text, add_special_tokens=False)
        assert b"".join(map(ours.bytes_of, tokens)).decode() == text
        assert decode(ours, tokens, frozenset()) == text


@released
def test_llama_3_s_released_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    shutil.copyfile(DATA / "llama3" / "tokenizer.model", tmp_path / "tiktoken.model")
    ours, theirs = load(tmp_path / "tiktoken.model"), TokenizersBackend.from_pretrained(tmp_path)
    for text in random_texts():
        tokens = theirs.encode(text)
        assert ours.encode(text) == [128_000, *tokens]
        assert decode(ours, tokens, frozenset()) == text
    named = "<|finetune_right_pad_id|><|python_tag|><|reserved_special_token_245|>"
    assert ours.encode(named) == [128_000, 128_004, 128_010, 128_255]


def test_a_config_names_a_tiktoken_file_s_added_tokens(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(tiktoken_ranks())
    added = {263: {"content": "<|im_end|>", "special": True}, 520: {"content": "<cite>"}}
    write_config(tmp_path, added_tokens_decoder=added)
    ours = load(tmp_path / "tokenizer.model")
    assert ours.encode("<|im_end|><cite>", add_special_tokens=False) == [263, 520]
    assert decode(ours, [263, 520], ours.control_ids) == "<cite>"


def test_word_pieces_are_joined_and_a_last_token_is_no_prefix(tmp_path):
    pieces = ["[UNK]", "[SEP]", "tea", "##pot", "lid"]
    backend = tokenizers.Tokenizer(models.WordPiece({each: n for n, each in enumerate(pieces)}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    backend.post_processor = processors.TemplateProcessing(
        "$A [SEP]", special_tokens=[("[SEP]", 1)]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    ours = tokenizer_in(tmp_path)
    assert (ours.vocabulary.prefix, ours.encode("teapot lid")) == ([], [2, 3, 4, 1])
    assert decode(ours, [2, 3, 4], frozenset()) == backend.decode([2, 3, 4])


@pytest.mark.parametrize("text", ["<e>", "＜e＞", "<E>", "a<e><e>"])
def test_neither_a_normaliser_nor_a_merge_makes_a_control_token_of_text(tmp_path, text):
    pieces = ["<", "e", ">", "a", "<e", "<e>"]
    merges = [("<", "e"), ("<e", ">")]
    backend = tokenizers.Tokenizer(models.BPE({each: n for n, each in enumerate(pieces)}, merges))
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    backend.add_special_tokens([AddedToken("<e>", normalized=True)])
    backend.save(str(tmp_path / "tokenizer.json"))
    ours = tokenizer_in(tmp_path)
    tokens = ChatFormat(ours, "{{ messages[0].content }}<e>").encode(
        [{"role": "user", "content": text}]
    )
    assert (tokens.count(5), tokens[-1]) == (1, 5)
    assert decode(ours, tokens, ours.control_ids) == backend.normalizer.normalize_str(text)


def test_kimi_s_tiktoken_file_cuts_at_han_and_at_capitals_and_adds_no_beginning(tmp_path):
    """Its ranks are made up: pairs of bytes, and enough unreachable tokens to be as many."""
    pairs = [b"aB", b"Bc", b"a\xe4", b"12"]
    tokens = [*(bytes([byte]) for byte in range(256)), *pairs]
    tokens += [b"\xff%d" % n for n in range(163_584 - len(tokens))]
    lines = (b"%s %d\n" % (base64.b64encode(token), n) for n, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    tokenizer = load(locate_tokenizer(None, [tmp_path]))
    pieces = [tokenizer.bytes_of(token) for token in tokenizer.encode("aBc a一 12")]
    assert pieces == [b"a", b"Bc", b" ", b"a", b"\xe4", b"\xb8", b"\x80", b" ", b"12"]
    assert (tokenizer.token_count, tokenizer.encode("[EOS]")) == (163_840, [163_585])

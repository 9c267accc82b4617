"""Released configs and tokenizers, from the folder that $LOCKSTEP_TEST_DATA names."""

import os
import shutil
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.checkpoint.metadata import Checkpoint, detect_format
from lockstep.engine.errors import StartupError
from lockstep.engine.text.detokenizer import Detokenizer

DATA = Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset"))
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="LOCKSTEP_TEST_DATA names no folder")

PARAMETERS = {
    "baichuan2-13b-chat": 13_896_668_160,
    "baichuan2-7b": 7_505_973_248,
    "chatglm2-6b": 6_243_584_000,
    "chatglm3-6b": 6_243_584_000,
    "codellama-7b": 6_738_546_688,
    "deepseek-coder-1.3b-instruct": 1_346_471_936,
    "gemma-2b": 2_506_172_416,
    "internlm-20b-as-llama": 20_088_714_240,
    "internlm-7b": 7_321_948_160,
    "internlm2-chat-7b": 7_737_708_544,
    "llama-2-13b": 13_015_864_320,
    "llama-2-13b.params": 13_015_864_320,
    "llama-2-70b": 68_976_648_192,
    "llama-2-70b.params": 68_976_648_192,
    "llama-2-7b": 6_738_415_616,
    "llama-2-7b.params": 6_738_415_616,
    "llama-3-8b": 8_030_261_248,
    "llama-3.1-8b.params": 8_030_261_248,
    "llama-3.2-1b": 1_235_814_400,
    "mistral-7b-v0.1": 7_241_732_096,
    "mixtral-8x7b-v0.1": 46_702_792_704,
    "qwen-7b-chat": 7_721_324_544,
    "qwen1.5-7b": 7_721_324_544,
    "yuan2-2b": 2_088_724_480,
}
CONFIG_OF_TOKENIZER = {
    "baichuan2": "baichuan2-13b-chat",
    "chatglm3": "chatglm3-6b",
    "internlm": "internlm-7b",
    "llama2": "llama-2-7b.params",
    "llama3": "llama-3.1-8b.params",
    "qwen": "qwen-7b-chat",
    "yuan2": "yuan2-2b",
}
TEXTS = [
    "请帮忙作一首诗，主题是冬至。鬱蒼",
    "a 🦜 and 👩‍👩‍👧!",
    "def f(x):\n    if x:\n\t\treturn  1\n",
    "  led by spaces",
]


def folder_with(config, tokenizer, folder):
    shutil.copytree(DATA / "tokenizers" / tokenizer, folder, copy_function=shutil.copyfile)
    folder.chmod(0o700)
    name = "params.json" if config.endswith(".params") else "config.json"
    shutil.copyfile(DATA / "model-configs" / f"{config}.json", folder / name)
    return folder


def test_every_file_is_covered():
    configs = {path.stem for path in (DATA / "model-configs").glob("*.json")}
    assert {name for name in configs if not name.endswith((".generation", ".tokenizer"))} == set(
        PARAMETERS
    )
    assert {path.name for path in (DATA / "tokenizers").iterdir() if path.is_dir()} == set(
        CONFIG_OF_TOKENIZER
    )


@pytest.mark.parametrize("config", PARAMETERS)
def test_a_config_gives_the_released_parameter_count(config, tmp_path):
    spec = detect_format(folder_with(config, "llama2", tmp_path / "model")).family(None).spec()
    assert spec.parameters() == PARAMETERS[config]
    assert spec.attention[0].has_alibi == (config == "baichuan2-13b-chat")


def test_llama_2_s_tokenizer_is_refused_on_llama_3(tmp_path):
    with pytest.raises(StartupError, match="has 32,000 tokens, and the model 128,256"):
        Checkpoint.open(folder_with("llama-3-8b", "llama2", tmp_path / "model"))


@pytest.fixture(scope="module", params=CONFIG_OF_TOKENIZER)
def released(request, tmp_path_factory):
    name = request.param
    return name, Checkpoint.open(
        folder_with(CONFIG_OF_TOKENIZER[name], name, tmp_path_factory.mktemp(name) / "chat")
    )


@pytest.mark.parametrize("text", TEXTS)
def test_text_round_trips_whole_and_from_any_cut(released, text):
    tokenizer = released[1].tokenizer
    tokens, skipped = tokenizer.encode(text), tokenizer.control_ids
    for cut in range(len(tokens) + 1):
        head, tail = Detokenizer(tokenizer, skipped), Detokenizer(tokenizer, skipped, tokens[:cut])
        assert "".join([*map(head.add, tokens[:cut]), *map(tail.add, tokens[cut:])]) == text


def test_a_chat_gets_the_ids_that_the_model_s_own_code_builds(released):
    name, checkpoint = released
    tokenizer = checkpoint.tokenizer
    if name in ("llama3", "qwen"):

        def plain(text):
            return tokenizer.encode(text, add_special_tokens=False)
    else:
        plain = SentencePieceProcessor(str(checkpoint.tokenizer_file)).encode

    def header(role):
        return [128_006, role, 128_007, "\n\n"]

    def chatml(role, text):
        return [151_644, f"{role}\n{text}", 151_645, "\n"]

    expected, ends = {
        "baichuan2": (["S", 195, "U", 196, "A", 195, "V", 196], {2}),
        "chatglm3": (
            [
                64_790,
                64_792,
                64_794,
                "\n",
                "S",
                64_795,
                "\n",
                "U",
                64_796,
                "\n",
                "A",
                64_795,
                "\n",
                "V",
                64_796,
            ],
            {2, 64_795, 64_797},
        ),
        "internlm": (
            [1, "<|System|>:S\n<|User|>:U\n<|Bot|>:A", 103_028, "\n<|User|>:V\n<|Bot|>:"],
            {2, 103_028},
        ),
        "llama2": (
            [1, "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A ", 2, 1, "[INST] V [/INST]"],
            {2},
        ),
        "llama3": (
            [
                128_000,
                *header("system"),
                "S",
                128_009,
                *header("user"),
                "U",
                128_009,
                *header("assistant"),
                "A",
                128_009,
                *header("user"),
                "V",
                128_009,
                *header("assistant"),
            ],
            {128_001, 128_008, 128_009},
        ),
        "qwen": (
            [
                *chatml("system", "S"),
                *chatml("user", "U"),
                *chatml("assistant", "A"),
                *chatml("user", "V"),
                151_644,
                "assistant\n",
            ],
            {151_643, 151_644, 151_645},
        ),
        "yuan2": (["S\nU<n>A<n>V", 77_187], {2, 77_185}),
    }[name]
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, "SUAV", strict=True)]
    tokens = ChatFormat.load(checkpoint.folder, tokenizer, None).encode(messages)
    assert tokens == [
        token for part in expected for token in (plain(part) if isinstance(part, str) else [part])
    ]
    assert checkpoint.end_tokens == ends

"""A checkpoint's tokenizer: text to ids, and each id's bytes."""

import codecs
import re
from functools import cached_property
from pathlib import Path

from lockstep.engine.errors import StartupError
from lockstep.engine.files import require_file
from lockstep.engine.text.conventions import TURN_ENDS, Conventions
from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.json_file import JsonVocabulary
from lockstep.engine.text.vocabularies.pretrained import from_tokenizer_json, from_vocab_json
from lockstep.engine.text.vocabularies.sentencepiece_file import SentencePieceVocabulary
from lockstep.engine.text.vocabularies.tiktoken_file import (
    KIMI,
    LLAMA_3,
    QWEN,
    Dialect,
    TiktokenVocabulary,
)
from lockstep.engine.text.vocabularies.vocabulary import Vocabulary

_TIKTOKEN_LINE = re.compile(rb"\s*[A-Za-z0-9+/=]+ \d+\r?\n")


class Tokenizer:
    """A vocabulary, and which of its tokens are control tokens, named ones or end tokens."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        config: TokenizerConfig,
        conventions: Conventions,
        folder: Path | None = None,
    ) -> None:
        self.vocabulary = vocabulary
        self.conventions = conventions
        self.folder = folder
        self.chat_templates = config.chat_template
        self.token_count = vocabulary.size

        spelling_of = {token: spelling for spelling, token in vocabulary.added.items()}
        own = {
            "bos_token": vocabulary.beginning,
            "eos_token": vocabulary.end,
        } | conventions.named_ids
        self.named_tokens = {
            name: spelling_of[token] for name, token in own.items() if token in spelling_of
        }
        self.named_tokens |= config.named_tokens
        named = {*self.named_tokens.values(), *config.special_tokens, *TURN_ENDS}
        self.control_tokens = {
            spelling: token
            for spelling, token in vocabulary.added.items()
            if token in vocabulary.special or spelling in named
        }
        self.control_ids = frozenset(self.control_tokens.values()) | vocabulary.special

        ends = [self.named_tokens.get("eos_token", ""), *conventions.ends]
        ends += (spelling for spelling in TURN_ENDS if spelling in vocabulary.added)
        self.end_tokens = [token for token in map(vocabulary.id_of, ends) if token is not None]

    @classmethod
    def load(cls, path: Path, conventions: Conventions) -> "Tokenizer":
        """Read a tokenizer file. Its content tells its kind: Llama 2's and 3's have one name."""
        config = TokenizerConfig.load(path.parent)
        content = require_file(path).read_bytes().removeprefix(codecs.BOM_UTF8)
        vocabulary: Vocabulary
        try:
            if path.name.lower() == "vocab.json":
                vocabulary = JsonVocabulary(from_vocab_json(path, content, config))
            elif path.suffix.lower() == ".json":
                vocabulary = JsonVocabulary(from_tokenizer_json(path, content, config))
            elif _TIKTOKEN_LINE.match(content):
                vocabulary = TiktokenVocabulary(
                    content, config, _dialect_of(path, content, conventions)
                )
            else:
                vocabulary = SentencePieceVocabulary(content, config, conventions)
        except Exception as error:  # the libraries have no error classes of their own
            raise StartupError(f"{path} is not a tokenizer for this model: {error}") from error
        return cls(vocabulary, config, conventions, path.parent)

    def encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        """A text's ids. By default they get the tokenizer's prefix, but never twice."""
        tokens = self.vocabulary.encode(text, add_special_tokens is not False)
        prefix = self.vocabulary.prefix
        is_doubled = add_special_tokens is None and tokens[: 2 * len(prefix)] == 2 * prefix
        return tokens[len(prefix) :] if is_doubled else tokens

    def bytes_of(self, token: int) -> bytes:
        """A token's text, as bytes, since it may end partway through a character."""
        return self._token_bytes[token] if token < self.token_count else b""

    @cached_property
    def longest_token_bytes(self) -> int:
        return max(map(len, self._token_bytes))

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        table = self.vocabulary.token_bytes()
        for spelling, shown in self.conventions.shown_as.items():
            if (token := self.vocabulary.id_of(spelling)) is not None:
                table[token] = shown.encode()
        return table


def _dialect_of(path: Path, content: bytes, conventions: Conventions) -> Dialect:
    """Whose a tiktoken file is. No other kind's pattern and control tokens are known."""
    ranks = len(content.split()) // 2
    if ranks == KIMI.ranks:
        return KIMI
    if ranks == QWEN.ranks or path.suffix.lower() == ".tiktoken":
        return QWEN
    is_named_as_kimi_s = path.name == "tiktoken.model" and ranks != LLAMA_3.ranks
    if conventions.chat_format is not None or is_named_as_kimi_s:
        raise ValueError("it is a tiktoken file, but neither Qwen's nor a Llama's nor Kimi's")
    return LLAMA_3

"""A checkpoint's tokenizer: text to ids, and each id's bytes."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from lockstep.engine.checkpoint.files import require_file
from lockstep.engine.errors import StartupError
from lockstep.engine.text.tokenizer_config import TokenizerConfig

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.chat_template = config.chat_template
        self.token_count: int = max(backend.get_vocab().values()) + 1
        self.named_tokens = config.named_tokens
        named = {*self.named_tokens.values(), *(config.additional_special_tokens or ())}
        self.control_tokens: dict[str, int] = {
            token.content: token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special or token.content in named
        }
        self.control_ids = frozenset(self.control_tokens.values())
        self.end_tokens = self._named_ids("eos_token")

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        path = require_file(folder / "tokenizer.json")
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library has no error class of its own
            raise StartupError(f"{path} is not a tokenizer: {error}") from error
        return cls(backend, TokenizerConfig.load(folder))

    def encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        """By default, add what the tokenizer adds, but never a second beginning-of-text token."""
        (encoding,) = self.backend.encode_batch_fast(  # unlike `encode`, this releases the GIL
            [text], add_special_tokens=add_special_tokens is not False
        )
        ids: list[int] = encoding.ids
        doubled = len(ids) > 1 and ids[:2] == 2 * self._named_ids("bos_token")
        if add_special_tokens is None and doubled and encoding.special_tokens_mask[0]:
            return ids[1:]
        return ids

    def bytes_of(self, token: int) -> bytes:
        """A token may end partway through a character, so its text is bytes."""
        return self._token_bytes[token] if token < self.token_count else b""

    @cached_property
    def longest_token_bytes(self) -> int:
        return max(map(len, self._token_bytes))

    @cached_property
    def drops_first_space(self) -> bool:
        """SentencePiece puts a space before a text, and takes it off again when decoding."""
        return any(
            step["type"] == "Strip" or step.get("prepend_scheme", "never") != "never"
            for step in self._decoding_steps
        )

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        byte_level = any(step["type"] == "ByteLevel" for step in self._decoding_steps)
        spell = _byte_level_speller() if byte_level else _sentencepiece_bytes
        table = [b""] * self.token_count
        for piece, token in self.backend.get_vocab().items():
            table[token] = piece.encode() if token in self.control_ids else spell(piece)
        return table

    @cached_property
    def _decoding_steps(self) -> list[dict[str, Any]]:
        if self.backend.decoder is None:
            return []
        decoder = json.loads(self.backend.decoder.__getstate__())
        return list(decoder.get("decoders", [decoder]))

    def _named_ids(self, name: str) -> list[int]:
        token = self.backend.token_to_id(self.named_tokens.get(name, ""))
        return [] if token is None else [token]


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def _byte_level_speller() -> Callable[[str], bytes]:
    """Printable Latin-1 bytes stand for themselves, and the rest for U+0100 onwards, in order."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    byte_of = {letter: ord(letter) for letter in alphabet if ord(letter) < 256}
    unprintable = [byte for byte in range(256) if chr(byte) not in byte_of]
    byte_of |= zip(alphabet[len(byte_of) :], unprintable, strict=True)

    def spell(piece: str) -> bytes:
        try:
            return bytes(map(byte_of.__getitem__, piece))
        except KeyError:  # an added token, written as plain text
            return piece.encode()

    return spell

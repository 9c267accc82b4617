"""What every kind of tokenizer file provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

Part = str | int  # plain text, or a token id

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class SpecialTokens(NamedTuple):
    """What a tokenizer puts around one text, or around a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    marks_second: bool = False  # whether the second text, and what follows, has the token type 1

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Vocabulary(ABC):
    """A tokenizer file's tokens, and its way of cutting text into them."""

    size: int
    added: dict[str, int]  # tokens that are matched whole in a text, by spelling
    special: set[int]  # tokens that have no text of their own
    prefix: list[int]  # what the tokenizer puts before a text
    suffix: Sequence[int] = ()  # and after it
    beginning = end = -1  # if the file itself names these tokens
    drops_first_space = False  # SentencePiece adds one before a text, and removes it on decoding

    @abstractmethod
    def id_of(self, spelling: str) -> int | None: ...

    @abstractmethod
    def token_bytes(self) -> list[bytes]: ...

    @abstractmethod
    def encode_parts(self, parts: Sequence[Part], guarded: Collection[str]) -> list[int]:
        """The ids of texts and ids together. No text may yield a token that is `guarded`."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens = self.encode_parts([text], ())
        return [*self.prefix, *tokens, *self.suffix] if add_special_tokens else tokens

    def special_tokens(self, is_pair: bool) -> SpecialTokens:
        return SpecialTokens(self.prefix, [*self.suffix, *self.prefix] * is_pair, [*self.suffix])

    def _split_at_added(self, parts: Sequence[Part], guarded: Collection[str]) -> list[Part]:
        """The parts, with each added token that a text spells, and may yield, as its id."""
        pattern = _splitter(frozenset(self.added.keys() - guarded))
        split: list[Part] = []
        for part in parts:
            if isinstance(part, int):
                split.append(part)
                continue
            pieces = enumerate(pattern.split(part))
            split += (self.added[piece] if index % 2 else piece for index, piece in pieces)
        return split


@lru_cache(maxsize=32)
def _splitter(spellings: frozenset[str]) -> re.Pattern[str]:
    return re.compile(f"({any_of(spellings)})")


def any_of(spellings: Collection[str]) -> str:
    """A pattern for any of these spellings, which prefers the longest."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

"""A tokenizer of the `tokenizers` library, the form that a `tokenizer.json` stores."""

import json
import secrets
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

import tokenizers

from lockstep.engine.text.vocabularies.vocabulary import (
    Part,
    SpecialTokens,
    Vocabulary,
    sentencepiece_bytes,
)


class JsonVocabulary(Vocabulary):
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._secret = secrets.token_hex(16)
        self._aliased = cache(self._make_aliased)
        self._added_tokens = backend.get_added_tokens_decoder()
        self.size = max(backend.get_vocab().values()) + 1
        self.added = {token.content: token_id for token_id, token in self._added_tokens.items()}
        self.special = {token_id for token_id, token in self._added_tokens.items() if token.special}
        sample = backend.encode("a")
        self.prefix = sample.ids[: len(list(takewhile(bool, sample.special_tokens_mask)))]
        self._unknown = backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>")

        decoder = (
            json.loads(backend.decoder.__getstate__()) if backend.decoder else {"decoders": []}
        )
        steps = decoder.get("decoders", [decoder])
        self._spell = _speller({step["type"]: step for step in steps})
        self.drops_first_space = any(
            step["type"] in ("Strip", "WordPiece") or step.get("prepend_scheme", "never") != "never"
            for step in steps
        )

    def id_of(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    def token_bytes(self) -> list[bytes]:
        table = [b""] * self.size
        for piece, token in self._backend.get_vocab().items():
            table[token] = piece.encode() if self._is_literal(piece, token) else self._spell(piece)
        return table

    def _is_literal(self, piece: str, token: int) -> bool:
        """Whether it is an added token that stands for its spelling, and for no other text.

        A byte-level model knows `ü` as the byte 0xFC, which is no text.
        """
        if token not in self._added_tokens:
            return False
        if token in self.special or self._backend.model.token_to_id(piece) is None:
            return True
        return "\ufffd" in self._spell(piece).decode(errors="replace")

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self._backend, text, add_special_tokens)

    def special_tokens(self, is_pair: bool) -> SpecialTokens:
        sample = self._backend.encode("a", "a" if is_pair else None)
        own = [at for at, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        first, end = own[0], own[-1] + 1
        between = [sample.ids[at] for at in range(first, end) if at not in own]
        marks_second = bool(sample.type_ids[end - 1])
        return SpecialTokens(sample.ids[:first], between, sample.ids[end:], marks_second)

    def encode_parts(self, parts: Sequence[Part], guarded: Collection[str]) -> list[int]:
        """Encode the parts as one text, so that the library decides the cuts at control tokens.

        If a text would yield a guarded token, the real ones go by secret aliases instead. It may
        do so by quoting one, or through a normaliser or a merge.
        """
        banned = {self.added[spelling] for spelling in guarded} - {self._unknown}
        texts = [part for part in parts if isinstance(part, str)]
        if not any(spelling in text for text in texts for spelling in guarded):
            tokens = _encode(self._backend, _joined(parts, self._spelling), False)
            if [t for t in tokens if t in banned] == [part for part in parts if part in banned]:
                return tokens
        backend, real_id_of = self._aliased(frozenset(guarded))
        tokens = []
        for token in _encode(backend, _joined(parts, self._alias), False):
            is_banned = token in banned
            tokens += self._letter_by_letter(token) if is_banned else [real_id_of.get(token, token)]
        return tokens

    def _letter_by_letter(self, token: int) -> list[int]:
        model = self._backend.model
        return [piece.id for letter in self._spelling(token) for piece in model.tokenize(letter)]

    def _spelling(self, token: int) -> str:
        return str(self._added_tokens[token].content)

    def _alias(self, token: int) -> str:
        return f"{self._secret}a{token}z"

    def _make_aliased(
        self, guarded: frozenset[str]
    ) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        real_id_of = {}
        for real_id in map(self.added.__getitem__, guarded):
            token, alias = self._added_tokens[real_id], self._alias(real_id)
            habits = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
            backend.add_tokens([tokenizers.AddedToken(alias, **habits)])
            real_id_of[backend.token_to_id(alias)] = real_id
        backend.add_special_tokens(list(guarded))
        backend.encode_special_tokens = True  # as the plain text that they are
        return backend, real_id_of


def _joined(parts: Sequence[Part], spell: Callable[[int], str]) -> str:
    return "".join(part if isinstance(part, str) else spell(part) for part in parts)


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Encode a batch of one: unlike `encode`, that call releases the GIL."""
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _speller(steps: dict[str, dict[str, Any]]) -> Callable[[str], bytes]:
    """From a piece to its bytes in the middle of a text, given the decoder's steps by type."""
    if "ByteLevel" in steps:
        return _byte_level_speller()
    if "WordPiece" in steps:
        return lambda piece: f" {piece}".removeprefix(" " + steps["WordPiece"]["prefix"]).encode()
    if "BPEDecoder" in steps:
        return lambda piece: piece.replace(steps["BPEDecoder"]["suffix"], " ").encode()
    return sentencepiece_bytes


def _byte_level_speller() -> Callable[[str], bytes]:
    """Printable Latin-1 bytes stand for themselves, and the rest for U+0100 onwards, in order."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    byte_of = {letter: ord(letter) for letter in alphabet if ord(letter) < 256}
    unprintable = [byte for byte in range(256) if chr(byte) not in byte_of]
    byte_of |= zip(alphabet[len(byte_of) :], unprintable, strict=True)

    def spell(piece: str) -> bytes:
        try:
            return bytes(map(byte_of.__getitem__, piece))
        except KeyError:  # a piece that is written as plain text
            return piece.encode()

    return spell

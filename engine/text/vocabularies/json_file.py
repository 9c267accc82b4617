"""A `tokenizer.json`, which decides everything itself."""

import json
import secrets
from collections.abc import Callable, Collection, Sequence
from functools import cache

import tokenizers

from lockstep.engine.text.vocabularies.vocabulary import Part, Vocabulary, sentencepiece_bytes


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
        self.prefix = self.encode("", add_special_tokens=True)[:1]

        decoder = (
            json.loads(backend.decoder.__getstate__()) if backend.decoder else {"decoders": []}
        )
        steps = decoder.get("decoders", [decoder])
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        self.drops_first_space = any(
            step["type"] == "Strip" or step.get("prepend_scheme", "never") != "never"
            for step in steps
        )

    def id_of(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    def token_bytes(self) -> list[bytes]:
        spell = _byte_level_speller() if self._is_byte_level else sentencepiece_bytes
        table = [b""] * self.size
        for piece, token in self._backend.get_vocab().items():
            table[token] = piece.encode() if token in self.special else spell(piece)
        return table

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self._backend, text, add_special_tokens)

    def encode_parts(self, parts: Sequence[Part], guarded: Collection[str]) -> list[int]:
        """How text is cut next to a control token is the library's business, so it sees the whole.

        If the text quotes a guarded token, the real ones go by secret aliases instead.
        """
        if not any(
            spelling in part for part in parts if isinstance(part, str) for spelling in guarded
        ):
            spelled = (
                part if isinstance(part, str) else self._added_tokens[part].content
                for part in parts
            )
            return self.encode("".join(spelled), add_special_tokens=False)
        backend, real_id_of = self._aliased(frozenset(guarded))
        text = "".join(part if isinstance(part, str) else self._alias(part) for part in parts)
        return [real_id_of.get(token, token) for token in _encode(backend, text, False)]

    def _alias(self, token: int) -> str:
        return f"{self._secret}a{token}z"

    def _make_aliased(
        self, guarded: frozenset[str]
    ) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        real_id_of = {}
        for real_id in map(self.added.__getitem__, guarded):
            token, alias = self._added_tokens[real_id], self._alias(real_id)
            habits = {
                "lstrip": token.lstrip,
                "rstrip": token.rstrip,
                "normalized": token.normalized,
            }
            backend.add_tokens([tokenizers.AddedToken(alias, **habits)])
            real_id_of[backend.token_to_id(alias)] = real_id
        backend.add_special_tokens(list(guarded))
        backend.encode_special_tokens = True  # as the plain text that they are
        return backend, real_id_of


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Unlike `encode`, the batch call releases the GIL."""
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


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

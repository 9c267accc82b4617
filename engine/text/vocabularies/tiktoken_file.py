"""A tiktoken file: lines of a token's bytes, in base64, and its rank. Llama 3 and Qwen use them."""

import base64
import unicodedata
from collections.abc import Collection, Sequence

import tiktoken

from lockstep.engine.text.vocabularies.vocabulary import Part, Vocabulary

_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONGEST_TEXT = 400_000  # characters at a time: the pattern overflows its stack on longer runs

_QWEN_SPECIALS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    *(f"<|extra_{n}|>" for n in range(205)),
]
_LLAMA_3_NAMES = {
    0: "begin_of_text",
    1: "end_of_text",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
}
_LLAMA_3_SPECIALS = [f"<|{_LLAMA_3_NAMES.get(n, f'reserved_{n}')}|>" for n in range(256)]


class TiktokenVocabulary(Vocabulary):
    def __init__(self, content: bytes, is_qwen: bool) -> None:
        words = content.split()
        ranks = {
            base64.b64decode(token, validate=True): int(rank)
            for token, rank in zip(words[::2], words[1::2], strict=True)
        }
        if sorted(ranks.values()) != list(range(len(ranks))) or len(ranks) < 256:
            raise ValueError("its ranks do not run from 0 without a gap")
        specials = _QWEN_SPECIALS if is_qwen else _LLAMA_3_SPECIALS
        self._is_qwen = is_qwen
        self._bytes = [*sorted(ranks, key=ranks.__getitem__), *map(str.encode, specials)]
        pattern = _PATTERN.replace("DIGITS", r"\p{N}" if is_qwen else r"\p{N}{1,3}")
        self._encoding = tiktoken.Encoding(
            "lockstep", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )

        self.size = len(self._bytes)
        self.added = {spelling: token for token, spelling in enumerate(specials, len(ranks))}
        self.special = set(self.added.values())
        self.beginning, self.end = (-1, len(ranks)) if is_qwen else (len(ranks), len(ranks) + 1)
        self.prefix = [] if is_qwen else [self.beginning]

    def id_of(self, spelling: str) -> int | None:
        return self.added.get(spelling)

    def token_bytes(self) -> list[bytes]:
        return list(self._bytes)

    def encode_parts(self, parts: Sequence[Part], guarded: Collection[str]) -> list[int]:
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, int):
                tokens.append(part)
                continue
            text = unicodedata.normalize("NFC", part) if self._is_qwen else part
            for start in range(0, len(text), _LONGEST_TEXT):
                tokens += self._encoding.encode_ordinary(text[start : start + _LONGEST_TEXT])
        return tokens

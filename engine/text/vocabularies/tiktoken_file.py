"""A tiktoken file: lines of a token's bytes, in base64, and its rank. Llama 3 and Qwen use them."""

import base64
import unicodedata
from collections.abc import Collection, Sequence

import tiktoken

from lockstep.engine.text.tokenizer_config import TokenizerConfig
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
_LLAMA_3_NAMES = [
    "begin_of_text",
    "end_of_text",
    "reserved_special_token_0",
    "reserved_special_token_1",
    "finetune_right_pad_id",
    "step_id",
    "start_header_id",
    "end_header_id",
    "eom_id",
    "eot_id",
    "python_tag",
    "image",
    *(f"reserved_special_token_{n}" for n in range(2, 246)),
]
_LLAMA_3_SPECIALS = [f"<|{name}|>" for name in _LLAMA_3_NAMES]


class TiktokenVocabulary(Vocabulary):
    def __init__(self, content: bytes, config: TokenizerConfig, is_qwen: bool) -> None:
        words = content.split()
        ranks = {
            base64.b64decode(token, validate=True): int(rank)
            for token, rank in zip(words[::2], words[1::2], strict=True)
        }
        if sorted(ranks.values()) != list(range(len(ranks))) or len(ranks) < 256:
            raise ValueError("its ranks do not run from 0 without a gap")
        spellings = dict(enumerate(_QWEN_SPECIALS if is_qwen else _LLAMA_3_SPECIALS, len(ranks)))
        stated = {t: each for t, each in config.added_tokens_decoder.items() if t >= len(ranks)}
        spellings |= {token: each.content for token, each in stated.items()}
        self.size = max(spellings) + 1
        self._is_qwen = is_qwen
        self._bytes = [
            *sorted(ranks, key=ranks.__getitem__),
            *(spellings.get(token, "").encode() for token in range(len(ranks), self.size)),
        ]
        pattern = _PATTERN.replace("DIGITS", r"\p{N}" if is_qwen else r"\p{N}{1,3}")
        self._encoding = tiktoken.Encoding(
            "lockstep", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )

        self.added = {spelling: token for token, spelling in spellings.items()}
        self.special = {
            token for token in spellings if token not in stated or stated[token].special
        }
        self.beginning, self.end = (-1, len(ranks)) if is_qwen else (len(ranks), len(ranks) + 1)
        self.prefix = [] if is_qwen else [self.beginning]

    def id_of(self, spelling: str) -> int | None:
        return self.added.get(spelling)

    def token_bytes(self) -> list[bytes]:
        return list(self._bytes)

    def encode_parts(self, parts: Sequence[Part], guarded: Collection[str]) -> list[int]:
        tokens: list[int] = []
        for part in self._split_at_added(parts, guarded):
            if isinstance(part, int):
                tokens.append(part)
                continue
            text = unicodedata.normalize("NFC", part) if self._is_qwen else part
            for start in range(0, len(text), _LONGEST_TEXT):
                tokens += self._encoding.encode_ordinary(text[start : start + _LONGEST_TEXT])
        return tokens

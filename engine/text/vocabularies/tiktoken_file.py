"""A tiktoken file: lines of a token's bytes, in base64, and its rank, for Llama 3, Qwen or Kimi."""

import base64
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import tiktoken

from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.vocabulary import Part, Vocabulary

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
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


@dataclass(frozen=True)
class Dialect:
    """What a tiktoken file leaves to its model's code."""

    ranks: int  # in the released file
    pattern: str
    specials: list[str]  # the tokens after the ranks, unless the config names them
    has_beginning: bool = True  # as the first of those, before the end token
    begins_prompts: bool = False
    normalises: bool = False


QWEN = Dialect(151_643, rf"{_WORD}|\p{{N}}|{_REST}", _QWEN_SPECIALS, False, normalises=True)
LLAMA_3 = Dialect(
    128_000,
    rf"{_WORD}|\p{{N}}{{1,3}}|{_REST}",
    [f"<|{name}|>" for name in _LLAMA_3_NAMES],
    begins_prompts=True,
)
KIMI = Dialect(
    163_584,
    rf"\p{{Han}}+|{_CASED_WORD}|\p{{N}}{{1,3}}|{_REST}",
    ["[BOS]", "[EOS]", *(f"<|reserved_token_{163_586 + n}|>" for n in range(254))],
)


class TiktokenVocabulary(Vocabulary):
    def __init__(self, content: bytes, config: TokenizerConfig, dialect: Dialect) -> None:
        words = content.split()
        ranks = {
            base64.b64decode(token, validate=True): int(rank)
            for token, rank in zip(words[::2], words[1::2], strict=True)
        }
        if sorted(ranks.values()) != list(range(len(ranks))) or len(ranks) < 256:
            raise ValueError("its ranks do not run from 0 without a gap")
        spellings = dict(enumerate(dialect.specials, len(ranks)))
        stated = {t: each for t, each in config.added_tokens_decoder.items() if t >= len(ranks)}
        spellings |= {token: each.content for token, each in stated.items()}
        self.size = max(spellings) + 1
        self._normalises = dialect.normalises
        self._bytes = [
            *sorted(ranks, key=ranks.__getitem__),
            *(spellings.get(token, "").encode() for token in range(len(ranks), self.size)),
        ]
        self._encoding = tiktoken.Encoding(
            "lockstep", pat_str=dialect.pattern, mergeable_ranks=ranks, special_tokens={}
        )

        self.added = {spelling: token for token, spelling in spellings.items()}
        self.special = {
            token for token in spellings if token not in stated or stated[token].special
        }
        self.beginning = len(ranks) if dialect.has_beginning else -1
        self.end = len(ranks) + dialect.has_beginning
        self.prefix = [self.beginning] if dialect.begins_prompts else []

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
            text = unicodedata.normalize("NFC", part) if self._normalises else part
            for start in range(0, len(text), _LONGEST_TEXT):
                tokens += self._encoding.encode_ordinary(text[start : start + _LONGEST_TEXT])
        return tokens

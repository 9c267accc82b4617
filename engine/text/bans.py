"""Which tokens would complete a banned word, whatever tokens began it."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import accumulate

from lockstep.engine.text.tokenizer import Tokenizer

_WORDS_REMEMBERED = 4096


class Bans:
    """Control tokens count as no text, since a reply may leave them out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._holding = lru_cache(_WORDS_REMEMBERED)(self._find_holding)

    def always(self, words: Sequence[str]) -> set[int]:
        """The tokens that hold a whole word, or are the control token that it spells."""
        controls = self._tokenizer.control_tokens
        banned = {controls[word] for word in words if word in controls}
        return banned.union(*(self._holding(word.encode()) for word in words))

    def after(self, words: Sequence[str], generated: Sequence[int]) -> set[int]:
        """The tokens that would finish a word which the reply has begun."""
        encoded = [word.encode() for word in words]
        tail, longest = b"", max(map(len, encoded))
        for token in reversed(generated):
            if len(tail) >= longest:
                break
            tail = self._text_of(token) + tail
        banned: set[int] = set()
        for word in encoded:
            begun = word.find(tail[-1:]) + 1 if tail else 0
            while 0 < begun < len(word):
                if tail.endswith(word[:begun]):
                    banned.update(self._starting_with(word[begun:]))
                begun = word.find(tail[-1:], begun) + 1
        return banned

    def _text_of(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.control_ids else self._tokenizer.bytes_of(token)

    def _starting_with(self, start: bytes) -> list[int]:
        first = end = bisect_left(self._by_text, (start, 0))
        while end < len(self._by_text) and self._by_text[end][0].startswith(start):
            end += 1
        return [token for _, token in self._by_text[first:end]]

    def _find_holding(self, word: bytes) -> list[int]:
        """One search through all tokens' text, which costs little more than its hits."""
        found, at = [], self._all_text.find(word)
        while at >= 0:
            index = bisect_right(self._ends, at)
            if at + len(word) <= self._ends[index]:
                found.append(self._by_text[index][1])
            at = self._all_text.find(word, self._ends[index])
        return found

    @cached_property
    def _by_text(self) -> list[tuple[bytes, int]]:
        return sorted((self._text_of(token), token) for token in range(self._tokenizer.token_count))

    @cached_property
    def _all_text(self) -> bytes:
        return b"".join(text for text, _ in self._by_text)

    @cached_property
    def _ends(self) -> list[int]:
        return list(accumulate(len(text) for text, _ in self._by_text))

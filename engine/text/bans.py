"""Which tokens would complete a banned word, whatever tokens began it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from lockstep.engine.text.phrases import PhraseMatcher, State
from lockstep.engine.text.tokenizer import Tokenizer

TokenIds = NDArray[np.intp]
Runs = frozenset[range]
"""A set of tokens, as runs of places in a `TokenIndex`."""


class TokenIndex:
    """Tokens in the order of their text. Control tokens have none: a reply may leave them out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        order = sorted(range(tokenizer.token_count), key=self.text_of)
        self._ids = np.array(order)
        self._texts = list(map(self.text_of, order))
        self._longest = max(map(len, self._texts))
        self._all_text = np.frombuffer(b"".join(self._texts), np.uint8)
        self._ends = np.cumsum(list(map(len, self._texts)))

    def text_of(self, token: int) -> bytes:
        return b"" if token in self.tokenizer.control_ids else self.tokenizer.bytes_of(token)

    def starting_with(self, start: bytes) -> range:
        if len(start) > self._longest:
            return range(0)
        end = bisect_right(self._texts, start, key=lambda text: text[: len(start)])
        return range(bisect_left(self._texts, start), end)

    def ids(self, runs: Iterable[range]) -> TokenIds:
        return np.concatenate([self._ids[run.start : run.stop] for run in (range(0), *runs)])

    def holding(self, word: bytes) -> TokenIds:
        """The tokens that contain `word`. NumPy does the search, so other threads can run."""
        if len(word) > self._longest:
            return self._ids[:0]
        starts = np.flatnonzero(self._all_text[: len(self._all_text) - len(word) + 1] == word[0])
        for offset, byte in enumerate(word[1:], start=1):
            starts = starts[self._all_text[starts + offset] == byte]
        places = np.searchsorted(self._ends, starts, side="right")
        return self._ids[places[starts + len(word) <= self._ends[places]]]


class BannedWords:
    """The words that a call bans. Its choices share what is learnt about them."""

    def __init__(self, index: TokenIndex, words: Sequence[str]) -> None:
        self._index = index
        self._matcher = PhraseMatcher(word.encode() for word in words)
        self._longest = max(map(len, self._matcher.phrases))
        self.start = self._matcher.start
        self._finishing: dict[State, Runs] = {self.start: frozenset()}

    def always(self) -> TokenIds:
        """The tokens that hold a whole word, or are the control token that it spells."""
        controls, words = self._index.tokenizer.control_tokens, self._matcher.phrases
        spelled = [controls[word] for word in map(bytes.decode, words) if word in controls]
        return np.concatenate([np.array(spelled, np.intp), *map(self._index.holding, words)])

    def after(self, state: State, tokens: Sequence[int]) -> State:
        tail = b""  # no more of the text than this decides the state
        for token in reversed(tokens):
            if len(tail) >= self._longest:
                break
            tail = self._index.text_of(token) + tail
        return self._matcher.states(state, tail)[-1] if tail else state

    def finishing(self, state: State) -> Runs:
        """The tokens that would finish a word which the text has begun."""
        unknown = []
        while state not in self._finishing and state.fallback:
            unknown.append(state)
            state = state.fallback
        runs = self._finishing[state]
        for longer in reversed(unknown):
            rests = (self._matcher.phrases[place][longer.length :] for place in longer.phrases)
            if own := set(filter(None, map(self._index.starting_with, filter(None, rests)))):
                runs |= own
            self._finishing[longer] = runs
        return runs


class BanTracker:
    """One reply's state among its banned words. It can be rebuilt from the reply's tokens."""

    def __init__(self, words: BannedWords) -> None:
        self._words = words
        self._state = words.start
        self._consumed = 0

    def banned_after(self, generated: Sequence[int]) -> Runs:
        self._state = self._words.after(self._state, generated[self._consumed :])
        self._consumed = len(generated)
        return self._words.finishing(self._state)

"""Tokens to text, one at a time, in whole characters."""

import codecs
from collections.abc import Sequence

from lockstep.engine.text.tokenizer import Tokenizer

_LONGEST_CHARACTER_BYTES = 4


class Detokenizer:
    """An incremental decoder. The pieces that it returns, joined, decode all the tokens."""

    def __init__(
        self, tokenizer: Tokenizer, skipped: frozenset[int], after: Sequence[int] = ()
    ) -> None:
        """`after` is the prompt, whose end decides a first space or half a character."""
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        context, tail = after[:-_LONGEST_CHARACTER_BYTES], after[-_LONGEST_CHARACTER_BYTES:]
        self._at_start = tokenizer.vocabulary.drops_first_space and self._skipped.issuperset(
            context
        )
        for token in tail:
            self.add(token)

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        piece = self._tokenizer.bytes_of(token)
        if self._at_start and piece:
            piece, self._at_start = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def finish(self) -> str:
        """The last text: U+FFFD, if a character was cut short."""
        return self._utf8.decode(b"", final=True)


def decode(tokenizer: Tokenizer, tokens: Sequence[int], skipped: frozenset[int]) -> str:
    detokenizer = Detokenizer(tokenizer, skipped)
    return "".join([*map(detokenizer.add, tokens), detokenizer.finish()])

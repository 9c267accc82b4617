"""Which tokens a request may draw next, as one bit a token: its bans, its list and its grammar."""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher
from numpy.typing import ArrayLike, NDArray

from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import SamplingParams
from lockstep.engine.text.bans import BannedWords, BanTracker, Runs, TokenIndex
from lockstep.engine.text.grammars import Constraint, Grammars
from lockstep.engine.text.tokenizer import Tokenizer

_BAN_MASKS_REMEMBERED = 512
_FULL_LEXER = "too many states"  # in llguidance's error

Bitmask = NDArray[np.int32]
"""Token `t` is allowed if bit `t % 32` of word `t // 32` is set."""


class SharedGrammar:
    """A call's compiled grammar.

    Copies of a matcher share one lexer, which gathers states from every reply until it is full and
    fails them all. That is no one reply's fault, so the grammar is then compiled afresh.
    """

    def __init__(self, grammars: Grammars, text: str) -> None:
        self.start = grammars.compile(text)
        self._grammars = grammars
        self._text = text

    def replace(self, full: LLMatcher) -> None:
        if self.start is full:
            self._grammars.compile.cache_clear()
            self.start = self._grammars.compile(self._text)


@dataclass(frozen=True)
class CompiledRules:
    """What a call's settings allow. It may take seconds to make, and all its choices share it."""

    stop_tokens: Collection[int]
    always: Bitmask | None
    early: Bitmask | None  # in place of `always`, until the reply has `min_tokens`
    min_tokens: int
    grammar: SharedGrammar | None
    words: BannedWords | None


class Rules:
    """One request's limits on its tokens."""

    def __init__(self, compiled: CompiledRules, prompt_length: int) -> None:
        self.stop_tokens = compiled.stop_tokens
        self.constraint: Constraint | None = None
        self.bans = BanTracker(compiled.words) if compiled.words else None
        self._compiled = compiled
        self._early_until = prompt_length + compiled.min_tokens  # a position
        self._origin: LLMatcher | None = None  # of which the constraint has a copy
        self.begin_grammar()

    def begin_grammar(self) -> None:
        """Start the grammar, or start again on a fresh lexer and read the reply anew."""
        if grammar := self._compiled.grammar:
            if self._origin:
                grammar.replace(self._origin)
            self._origin, self.constraint = grammar.start, Constraint(grammar.start.deep_copy())

    def fork(self) -> "Rules":
        """A copy to read draft tokens with, since these cannot forget any."""
        fork = copy(self)
        fork.constraint, fork.bans = self.constraint and self.constraint.fork(), copy(self.bans)
        return fork

    def fixed_mask(self, position: int) -> Bitmask | None:
        """The mask for the token at `position`, whatever the reply has said."""
        return self._compiled.early if position < self._early_until else self._compiled.always

    def apply_at(self, position: int) -> bool:
        return bool(self.constraint or self.bans) or self.fixed_mask(position) is not None


_Draw = tuple[Rules, int, Sequence[int]]


class TokenMasks:
    """Compiles each call's rules, and makes a step's masks from them."""

    def __init__(self, tokenizer: Tokenizer, limits: ModelLimits, threads: int) -> None:
        self.grammars = Grammars(tokenizer, limits.end_tokens, threads)
        self._limits = limits
        self._index = TokenIndex(tokenizer)
        self._words = -(-tokenizer.token_count // 32)
        self.nothing: Bitmask = np.zeros(self._words, np.int32)
        self._all_but = lru_cache(_BAN_MASKS_REMEMBERED)(self._find_all_but)

    def compile(self, params: SamplingParams) -> CompiledRules:
        stop_tokens, early = self._limits.stop_tokens(params), None
        words = BannedWords(self._index, params.bad_words) if params.bad_words else None
        masks = [self._bits(params.allowed_token_ids)] if params.allowed_token_ids else []
        if params.bad_token_ids:
            masks.append(~self._bits(params.bad_token_ids))
        if words and len(banned := words.always()):
            masks.append(~self._bits(banned))
        always = np.bitwise_and.reduce(masks) if masks else None
        if params.min_tokens:
            early = np.bitwise_and.reduce([*masks, ~self._bits(list(stop_tokens))])
        grammar = SharedGrammar(self.grammars, params.grammar) if params.grammar else None
        return CompiledRules(stop_tokens, always, early, params.min_tokens, grammar, words)

    def fill(self, draws: Sequence[_Draw]) -> list[Bitmask | Exception]:
        """A mask for each request, position and reply so far, or the reason why it has none."""
        masks = np.full((len(draws), self._words), -1, np.int32)
        errors = self._fill_grammars(masks, draws, range(len(draws)))
        for row in [row for row, error in errors.items() if _FULL_LEXER in str(error)]:
            del errors[row]
            draws[row][0].begin_grammar()
            errors |= self._fill_grammars(masks, draws, [row])
        for row, (rules, position, reply) in enumerate(draws):
            try:
                if (fixed := rules.fixed_mask(position)) is not None:
                    masks[row] &= fixed
                if rules.bans and (banned := rules.bans.banned_after(reply)):
                    masks[row] &= self._all_but(banned)
            except Exception as error:
                errors[row] = error
        return [errors.get(row, mask) for row, mask in enumerate(masks)]

    def _fill_grammars(
        self, masks: Bitmask, draws: Sequence[_Draw], rows: Iterable[int]
    ) -> dict[int, Exception]:
        constraints = {row: draws[row][0].constraint for row in rows}
        replies = {row: (each, draws[row][2]) for row, each in constraints.items() if each}
        return self.grammars.fill(masks, replies)

    def _find_all_but(self, banned: Runs) -> Bitmask:
        return ~self._bits(self._index.ids(banned))

    def _bits(self, tokens: ArrayLike) -> Bitmask:
        ids, flags = np.asarray(tokens, np.int64), np.zeros(32 * self._words, bool)
        flags[ids[(ids >= 0) & (ids < len(flags))]] = True
        return np.packbits(flags, bitorder="little").view(np.int32)

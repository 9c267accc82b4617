"""Which tokens a request may draw next, as one bit a token: its bans, its list and its grammar."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Request
from lockstep.engine.text.bans import Bans
from lockstep.engine.text.grammars import Constraint, Grammars
from lockstep.engine.text.tokenizer import Tokenizer

Bitmask = NDArray[np.int32]
"""Token `t` is allowed if bit `t % 32` of word `t // 32` is set."""


@dataclass(frozen=True)
class Rules:
    """One request's limits on its tokens."""

    request: Request
    stop_tokens: Collection[int]
    always: Bitmask | None
    early: Bitmask | None  # in place of `always`, until the reply has `min_tokens`
    early_until: int  # a position
    constraint: Constraint | None

    def fixed_mask(self, position: int) -> Bitmask | None:
        """For the token at `position`, whatever the reply has said."""
        return self.early if position < self.early_until else self.always

    def apply_at(self, position: int) -> bool:
        return self.request.params.reads_reply or self.fixed_mask(position) is not None


class TokenMasks:
    """Makes each request's rules, and a step's masks from them."""

    def __init__(self, tokenizer: Tokenizer, limits: ModelLimits, threads: int) -> None:
        self.grammars = Grammars(tokenizer, limits.end_tokens, threads)
        self._limits = limits
        self._bans = Bans(tokenizer)
        self._words = -(-tokenizer.token_count // 32)

    def rules_of(self, request: Request) -> Rules:
        params, always, early = request.params, None, None
        stop_tokens = self._limits.stop_tokens(params)
        banned = self._bans.always(params.bad_words).union(params.bad_token_ids)
        if params.allowed_token_ids:
            always = self._bits(params.allowed_token_ids) & ~self._bits(banned)
        elif banned:
            always = ~self._bits(banned)
        if params.min_tokens:
            early = ~self._bits(stop_tokens)
            early = early if always is None else early & always
        constraint = self.grammars.constraint(params.grammar) if params.grammar else None
        early_until = len(request.prompt) + params.min_tokens
        return Rules(request, stop_tokens, always, early, early_until, constraint)

    def fill(self, draws: Sequence[tuple[Rules, int, Sequence[int]]]) -> list[Bitmask | Exception]:
        """A mask for each request, position and reply so far, or the reason why it has none."""
        masks = np.full((len(draws), self._words), -1, np.int32)
        constrained = {
            row: (rules.constraint, reply)
            for row, (rules, _, reply) in enumerate(draws)
            if rules.constraint
        }
        errors: dict[int, Exception] = self.grammars.fill(masks, constrained)
        for row, (rules, position, reply) in enumerate(draws):
            try:
                if (fixed := rules.fixed_mask(position)) is not None:
                    masks[row] &= fixed
                words = rules.request.params.bad_words
                if words and (banned := self._bans.after(words, reply)):
                    masks[row] &= ~self._bits(banned)
            except Exception as error:
                errors[row] = error
        return [errors.get(row, mask) for row, mask in enumerate(masks)]

    def _bits(self, tokens: Collection[int]) -> Bitmask:
        ids, flags = np.fromiter(tokens, np.int64), np.zeros(32 * self._words, bool)
        flags[ids[(ids >= 0) & (ids < len(flags))]] = True
        return np.packbits(flags, bitorder="little").view(np.int32)

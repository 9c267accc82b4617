"""Holds a reply to a JSON schema, a regular expression or a list of choices, through llguidance."""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from lockstep.engine.errors import RequestError
from lockstep.engine.text.json_schema.rewriting import schema_rule
from lockstep.engine.text.json_schema.width import MAX_WIDTH
from lockstep.engine.text.rules import cause_of, grammar_of, regex_rule, require_within_limit
from lockstep.engine.text.tokenizer import Tokenizer

_MAX_EBNF_CHARACTERS = 16 * 1024  # it is translated in Python, in quadratic time at worst
_GRAMMARS_REMEMBERED = 256
_NEUTRAL_START = "\x02"  # takes SentencePiece's first space, and merges with nothing
# The parser keeps four to six items for each way in which a reply may go on.
_PARSER_LIMITS = LLParserLimits(max_items_in_row=10 * MAX_WIDTH, step_max_items=250 * MAX_WIDTH)


def json_grammar(schema: dict[str, Any]) -> str:
    """A grammar that enforces all of the schema. A schema that none can is refused."""
    return grammar_of(schema_rule(schema, is_strict=True).text)


def regex_grammar(pattern: str) -> str:
    return grammar_of(regex_rule(pattern))


def ebnf_grammar(rules: str) -> str:
    """A grammar from GBNF, the notation of llama.cpp and XGrammar, whose first rule is `root`."""
    if len(rules) > _MAX_EBNF_CHARACTERS:
        raise RequestError(f"grammar: it is over {_MAX_EBNF_CHARACTERS} characters", "grammar")
    try:
        return gbnf_to_lark(rules)
    except Exception as error:  # the translator has no error class of its own
        raise RequestError(f"grammar: {cause_of(str(error))}", "grammar") from error


class Constraint:
    """One reply's state in its grammar. It can be rebuilt from the reply's tokens."""

    def __init__(self, matcher: LLMatcher, consumed: int = 0) -> None:
        self._matcher = matcher
        self._consumed = consumed

    def after(self, generated: Sequence[int]) -> LLMatcher:
        """Its matcher, once that has read the reply so far."""
        self._matcher.consume_tokens(list(generated[self._consumed :]))
        self._consumed = len(generated)
        return self._matcher

    def forced_after(self, generated: Sequence[int]) -> list[int]:
        """The tokens that must come next. A grammar that has failed forces none."""
        return self.after(generated).compute_ff_tokens()

    def fork(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._consumed)


class Grammars:
    """Compiles and caches one tokenizer's grammars, and computes their token masks.

    Compiling may take seconds and releases the GIL, so do it first, on a thread of its own.
    """

    def __init__(self, tokenizer: Tokenizer, end_tokens: Set[int], threads: int = 1) -> None:
        self._tokenizer = tokenizer
        self._threads = threads
        self._end_tokens = sorted(end_tokens)
        self.compile = lru_cache(_GRAMMARS_REMEMBERED)(self._compile)

    def warm_up(self) -> None:
        """Index the vocabulary. That holds the GIL, so in a request it would stall others."""
        with suppress(Exception):  # it is an error only for a request with a grammar
            self._compile(regex_grammar("a"))

    def fill(
        self, masks: NDArray[np.int32], replies: Mapping[int, tuple[Constraint, Sequence[int]]]
    ) -> dict[int, Exception]:
        """Write into these rows a bit for each token that may come next.

        Returns an error for each row whose grammar cannot go on.
        """
        matchers: list[tuple[LLMatcher, int]] = []
        errors: dict[int, Exception] = {}
        for row, (constraint, reply) in replies.items():
            try:
                matchers.append((constraint.after(reply), row))
            except Exception as error:
                errors[row] = error
        if matchers:  # llguidance keeps a matcher's failure in that matcher
            fill_next_token_bitmask_par(self._executor, matchers, masks)
        return errors | {
            row: RequestError(f"the grammar cannot go on: {cause_of(matcher.get_error())}")
            for matcher, row in matchers
            if matcher.is_error()
        }

    def _compile(self, grammar: str) -> LLMatcher:
        require_within_limit(len(grammar))
        if not self._end_tokens:
            raise RequestError("grammar: this model has no end token to finish with", "grammar")
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_PARSER_LIMITS)
        first_step = matcher.deep_copy()
        first_step.compute_bitmask()  # a grammar that allows nothing fails only here
        # A warning means that part of the grammar would not be enforced.
        if (
            problems := [first_step.get_error()]
            if first_step.is_error()
            else matcher.get_grammar_warnings()
        ):
            raise RequestError(f"grammar: {cause_of(problems[0])}", "grammar")
        return matcher

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(self._threads)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(_TokenizerView(self._tokenizer, self._end_tokens[0]))
        return LLTokenizer(wrapper, eos_token=self._end_tokens)


class _TokenizerView:
    """A tokenizer in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_token: int) -> None:
        self.eos_token_id = end_token
        self.tokens = list(map(tokenizer.bytes_of, range(tokenizer.token_count)))
        self.special_token_ids = sorted(tokenizer.control_ids)
        self._tokenizer = tokenizer
        self._start_tokens = len(self._encode(""))

    def __call__(self, text: bytes) -> list[int]:
        """Encode as in the middle of a text: with no first space, and no control tokens."""
        return self._encode(text.decode())[self._start_tokens :]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.vocabulary.encode_parts(
            [_NEUTRAL_START + text], self._tokenizer.control_tokens
        )

"""Holds a reply to a JSON schema, a regular expression or a list of choices, through llguidance."""

import json
import re
from collections.abc import Mapping, Sequence, Set
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from lockstep.engine.errors import RequestError
from lockstep.engine.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 256 * 1024
_MAX_EBNF_CHARACTERS = 16 * 1024  # it is translated in Python, in quadratic time at worst
_GRAMMARS_REMEMBERED = 256
_NEUTRAL_START = "\x02"  # takes SentencePiece's first space, and merges with nothing


def json_rule(schema: dict[str, Any]) -> str:
    """Whitespace is fixed: a model left free to write it may never write anything else."""
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return "%json " + json.dumps(schema | {"x-guidance": layout})


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"


def text_rule(*choices: str) -> str:
    spelled = (json.dumps(choice, ensure_ascii=False) for choice in choices)
    return " | ".join(spelled).replace("\x7f", "\\u007f")  # JSON allows it bare, and Lark does not


def grammar_of(rule: str) -> str:
    return f"start: {rule}"


def json_grammar(schema: dict[str, Any]) -> str:
    return grammar_of(json_rule(schema))


def regex_grammar(pattern: str) -> str:
    return grammar_of(regex_rule(pattern))


def ebnf_grammar(rules: str) -> str:
    """In GBNF, the dialect of llama.cpp and XGrammar, which starts at the rule `root`."""
    if len(rules) > _MAX_EBNF_CHARACTERS:
        raise RequestError(f"grammar: it is over {_MAX_EBNF_CHARACTERS} characters", "grammar")
    try:
        return gbnf_to_lark(rules)
    except Exception as error:  # the translator has no error class of its own
        raise RequestError(f"grammar: {_cause(str(error))}", "grammar") from error


class Constraint:
    """One reply's way through its grammar. It can be rebuilt from the reply's tokens."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._consumed = 0

    def after(self, generated: Sequence[int]) -> LLMatcher:
        """Its matcher, once that has read the reply so far."""
        self._matcher.consume_tokens(list(generated[self._consumed :]))
        self._consumed = len(generated)
        return self._matcher


class Grammars:
    """Compiling may take seconds and releases the GIL, so do it first, on a thread of its own."""

    def __init__(self, tokenizer: Tokenizer, end_tokens: Set[int], threads: int = 1) -> None:
        self._tokenizer = tokenizer
        self._threads = threads
        self._end_tokens = sorted(end_tokens)
        self.compile = lru_cache(_GRAMMARS_REMEMBERED)(self._compile)

    def constraint(self, grammar: str) -> Constraint:
        return Constraint(self.compile(grammar).deep_copy())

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
            row: RequestError(f"the grammar cannot go on: {_cause(matcher.get_error())}")
            for matcher, row in matchers
            if matcher.is_error()
        }

    def _compile(self, grammar: str) -> LLMatcher:
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"grammar: it is over {MAX_GRAMMAR_CHARACTERS} characters", "grammar"
            )
        if not self._end_tokens:
            raise RequestError("grammar: this model has no end token to finish with", "grammar")
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        first_step = matcher.deep_copy()
        first_step.compute_bitmask()  # a grammar that allows nothing fails only here
        # A warning means that part of the grammar would not be enforced.
        if (
            problems := [first_step.get_error()]
            if first_step.is_error()
            else matcher.get_grammar_warnings()
        ):
            raise RequestError(f"grammar: {_cause(problems[0])}", "grammar")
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
        """As the middle of a text: with no first space, and no control tokens."""
        return self._encode(text.decode())[self._start_tokens :]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.vocabulary.encode_parts(
            [_NEUTRAL_START + text], self._tokenizer.control_tokens
        )


def _cause(message: str) -> str:
    """Without positions in a grammar that the caller never saw. A regex's fault comes later."""
    first = re.sub(r"^at \d+\(\d+\): ", "", message.strip().partition("\n")[0])
    detail = re.search(r"^error: (.*)", message, re.MULTILINE)
    return f"{first[:400]} {detail[1][:100]}" if detail else first[:500]

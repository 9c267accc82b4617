"""What a model that knows nothing might say under a grammar."""

import random
import re
from functools import cache

import numpy as np
from llguidance.numpy import allocate_token_bitmask

from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.grammars import Constraint, Grammars
from lockstep.engine.text.vocabularies.vocabulary import any_of


@cache
def grammars_of(tokenizer):
    return Grammars(tokenizer, {tokenizer.control_tokens["</s>"]})


@cache
def _closing_tokens(tokenizer):
    texts = map(tokenizer.bytes_of, range(tokenizer.token_count))
    return np.array([len(text) == 1 and text in b'"]},:/@.' for text in texts])


def _allowed(tokenizer, constraint, tokens):
    mask = allocate_token_bitmask(1, tokenizer.token_count)
    for error in grammars_of(tokenizer).fill(mask, {0: (constraint, tokens)}).values():
        raise error
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def _constraint(tokenizer, grammar):
    return Constraint(grammars_of(tokenizer).compile(grammar).deep_copy())


def walk(tokenizer, grammar, seed, start=(), haste=0.0):
    """`haste` is the chance of picking punctuation, where that is allowed."""
    end, tokens, chance = tokenizer.control_tokens["</s>"], list(start), random.Random(seed)
    constraint = _constraint(tokenizer, grammar)
    while True:
        allowed = _allowed(tokenizer, constraint, tokens)
        closing = allowed[_closing_tokens(tokenizer)[allowed]]
        options = closing if haste and len(closing) and chance.random() < haste else allowed
        token = end if end in allowed and chance.random() < 0.5 else int(chance.choice(options))
        if token == end:
            return decode(tokenizer, tokens, frozenset())
        tokens.append(token)


def ids_of(tokenizer, text):
    """A token for each byte, but for the spellings of control tokens."""
    first_byte = next(n for n in range(tokenizer.token_count) if tokenizer.bytes_of(n) == b"\0")
    controls = {it: token for it, token in tokenizer.control_tokens.items() if it != "</s>"}
    pieces = re.split(f"({any_of(controls)})", text)
    return [
        token
        for piece in pieces
        for token in (
            [controls[piece]]
            if piece in controls
            else [first_byte + byte for byte in piece.encode()]
        )
    ]


def allows(tokenizer, grammar, text):
    """Whether each mask in turn lets a model write `text`, byte by byte, and then end."""
    matcher = grammars_of(tokenizer).compile(grammar).deep_copy()
    for token in ids_of(tokenizer, text):
        matcher.compute_bitmask()
        assert not matcher.is_error(), matcher.get_error()
        if not matcher.try_consume_tokens([token]):
            return False
    return matcher.is_accepting()

"""What a model that knows nothing might say under a grammar."""

import random

import numpy as np
from llguidance.numpy import allocate_token_bitmask

from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.grammars import Grammars


def walk(tokenizer, grammar, seed, start=()):
    end = tokenizer.control_tokens["</s>"]
    grammars, tokens, chance = Grammars(tokenizer, {end}), list(start), random.Random(seed)
    constraint, mask = (
        grammars.constraint(grammar),
        allocate_token_bitmask(1, tokenizer.token_count),
    )
    while True:
        for error in grammars.fill(mask, {0: (constraint, tokens)}).values():
            raise error
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
        token = end if end in allowed and chance.random() < 0.5 else int(chance.choice(allowed))
        if token == end:
            return decode(tokenizer, tokens, frozenset())
        tokens.append(token)

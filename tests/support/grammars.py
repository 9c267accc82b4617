"""What a model that knows nothing might say under a grammar."""

import random

import numpy as np

from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.grammars import Grammars


def walk(tokenizer, grammar, seed, start=()):
    end = tokenizer.control_tokens["</s>"]
    constraint, tokens = Grammars(tokenizer, {end}).constraint(grammar), list(start)
    chance = random.Random(seed)
    while True:
        allowed = np.setdiff1d(range(tokenizer.token_count), constraint.banned_after(tokens))
        token = end if end in allowed and chance.random() < 0.5 else int(chance.choice(allowed))
        if token == end:
            return decode(tokenizer, tokens, frozenset())
        tokens.append(token)

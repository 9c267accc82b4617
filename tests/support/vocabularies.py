"""Tiny tokenizer files of each kind."""

import base64
import io
from functools import cache

from sentencepiece import SentencePieceTrainer

from support.models import CORPUS


@cache
def sentencepiece_model(symbols=(), first_space=True):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        user_defined_symbols=list(symbols),
        add_dummy_prefix=first_space,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()


def tiktoken_ranks():
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"is", b" is"]
    return b"".join(b"%s %d\n" % (base64.b64encode(token), n) for n, token in enumerate(tokens))

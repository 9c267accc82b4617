"""The shapes of well-known models, as folders that any engine can serve with random weights."""

import json
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Shape = dict[str, Any]  # a config.json

_END = "<|end|>"
_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "eos_token_id": 0,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000,
}


def _llama_3(hidden: int, mlp: int, layers: int, heads: int, tied: bool = False) -> Shape:
    return _COMMON | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "tie_word_embeddings": tied,
    }


def _mixture(experts: int, choices: int, mlp: int, layers: int) -> Shape:
    return _llama_3(hidden=2048, mlp=mlp, layers=layers, heads=32) | {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "head_dim": 128,
        "num_key_value_heads": 4,
        "num_local_experts": experts,
        "num_experts_per_tok": choices,
    }


SHAPES = {
    "1b": _llama_3(hidden=2048, mlp=8192, layers=16, heads=32, tied=True),
    "8b": _llama_3(hidden=4096, mlp=14_336, layers=32, heads=32),
    "70b": _llama_3(hidden=8192, mlp=28_672, layers=80, heads=64),
    # The experts of Qwen3-30B-A3B and of Qwen3-Next, in as many layers as make about 15 GB.
    "moe-128": _mixture(experts=128, choices=8, mlp=768, layers=12),
    "moe-512": _mixture(experts=512, choices=10, mlp=512, layers=4),
}


def write_shape(shape: Shape, folder: Path) -> Path:
    """Write a checkpoint with no weights.

    Its tokens are the bytes and short words, so that a grammar has a real tree to search.
    """
    letters = (
        "".join(each) for size in (2, 3, 4) for each in product(ascii_lowercase, repeat=size)
    )
    words = chain.from_iterable((word, "Ġ" + word) for word in letters)  # with a space, and without
    pieces = chain([_END], sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    vocabulary = {piece: token for token, piece in enumerate(islice(pieces, shape["vocab_size"]))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "config.json").write_text(json.dumps(shape))
    return folder

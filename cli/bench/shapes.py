"""The shapes of well-known models, as folders that `--load-format dummy` can serve."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000,
}


def _llama_3(hidden: int, mlp: int, layers: int, heads: int, tied: bool = False) -> dict[str, Any]:
    return _LLAMA_3 | {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "tie_word_embeddings": tied,
    }


SHAPES = {
    "1b": _llama_3(hidden=2048, mlp=8192, layers=16, heads=32, tied=True),
    "8b": _llama_3(hidden=4096, mlp=14_336, layers=32, heads=32),
    "70b": _llama_3(hidden=8192, mlp=28_672, layers=80, heads=64),
}


def write_shape(config: dict[str, Any], folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(config))
    words = {str(token): token for token in range(config["vocab_size"])}
    Tokenizer(WordLevel(words, unk_token="0")).save(str(folder / "tokenizer.json"))
    return folder

"""Llama 2's real tokenizer spells `quickSort` in two ways, and a stop word must catch both."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from sentencepiece import SentencePieceProcessor
from transformers import LlamaConfig, LlamaForCausalLM

from support.servers import serving

TOKENIZER = Path(os.environ.get("LOCKSTEP_TEST_DATA", "unset"), "tokenizers/llama2/tokenizer.model")
pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not TOKENIZER.is_file(), reason="LOCKSTEP_TEST_DATA names no folder"),
]

NEXT_PIECE = {
    "▁def": "▁quick",
    "▁quick": "Sort",
    "Sort": "(",
    "(": "quick",
    "quick": "Sort",
    "▁end": "</s>",
    "</s>": "▁quick",
}


def write_parrot(folder):
    """A Llama that follows `NEXT_PIECE`: its layer adds nothing, and its embeddings are one-hot."""
    pieces = SentencePieceProcessor(str(TOKENIZER))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, eos_token_id=0, **sizes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for channel, (piece, follower) in enumerate(NEXT_PIECE.items()):
            model.model.embed_tokens.weight[pieces[piece], channel] = 1
            model.lm_head.weight[pieces[follower], channel] = 1
    model.save_pretrained(folder)
    shutil.copyfile(TOKENIZER, folder / "tokenizer.model")
    return pieces


def test_quicksort_stops_under_either_tokenisation(tmp_path):
    pieces = write_parrot(tmp_path)
    assert pieces.encode("quickSort", out_type=str) == ["▁quick", "Sort"]
    assert pieces.encode("def quickSort(quickSort", out_type=str)[-2:] == ["quick", "Sort"]

    with serving(tmp_path) as server:

        def text(prompt, stop, more=""):
            body = f'"text_input": "{prompt}", "max_tokens": 100, "bad_words": "", {more}'
            body += f'"stop_words": "{stop}"'
            return server.curl("/v2/models/ensemble/generate", f"{{{body}}}")["text_output"]

        endless = '"end_id": -1, '
        assert text("def quickSort", "quickSort") == "def quickSort(quickSort"
        assert text("def", "quickSort") == "def quickSort"
        assert text("def", "") == "def quickSort" + "(quickSort" * 32 + "(quick"
        assert text("The end", "</s>", endless) == "The end"  # a special token has no text
        assert "quickSort" in text("The end", "", endless)

"""Encoders and vision towers on the Triton kernels."""

import numpy as np
import pytest
import torch
import transformers

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.request import Request, SamplingParams
from support.engines import driving, ids, random_prompt
from support.models import sentencepiece_tokenizer
from support.pictures import noise, request_about, write_vision_line


def test_a_reranker_is_accurate_and_its_neighbours_change_no_bit(target, dtype, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=400, num_hidden_layers=2, num_labels=1, initializer_range=0.1, **sizes
    )
    model = transformers.BertForSequenceClassification(config).eval().to(dtype)
    model.save_pretrained(tmp_path)
    sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    prompts = [random_prompt(length, seed=length) for length in (70, 5, 17)]
    asked = [Request(prompt, SamplingParams(), second_segment=3) for prompt in prompts]
    with driving(
        tmp_path, max_model_len=80, max_num_batched_tokens=64, **target.settings
    ) as driver:
        together = [output.vector for output in driver.run(*asked)]
        assert driver.run(asked[2])[0].vector == together[2]
    for prompt, vector in zip(prompts, together, strict=True):
        types = (torch.arange(len(prompt)) >= 3).long()
        expected = model.float()(torch.tensor([prompt]), token_type_ids=types[None]).logits.item()
        assert np.frombuffer(vector, np.float32) == pytest.approx(
            expected, abs=8 * torch.finfo(dtype).eps
        )


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_reply_about_a_picture_is_accurate_and_chunking_changes_no_bit(
    name, target, dtype, tmp_path
):
    oracle, parts = write_vision_line(name, tmp_path), ("The", noise(32, 24), "is")
    settings = {"max_tokens": 2, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    asked, outputs = request_about(Checkpoint.open(tmp_path), *parts, **settings), []
    for budget in (64, 20):
        with driving(tmp_path, max_num_batched_tokens=budget, **target.settings) as driver:
            outputs += driver.run(asked)
    assert outputs[0] == outputs[1] and outputs[0].error is None
    ours = torch.tensor([token.logprob for token in outputs[0].prompt_tokens + outputs[0].tokens])
    errors = (ours - oracle.logprobs(oracle.inputs(*parts), ids(outputs[0]))).abs()
    assert errors.max() < 64 * torch.finfo(dtype).eps

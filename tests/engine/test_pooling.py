"""Embeddings and scores, against sentence-transformers."""

import json
import random
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import transformers

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import ContextLengthError, StartupError
from lockstep.engine.pooling import PoolingOptions, PoolingProcessor
from lockstep.engine.request import SamplingParams
from support.encoders import PAIR_TEMPLATE, write_base, write_embedder, write_reranker
from support.engines import driving
from support.models import CORPUS, edit_json

WORDS = " ".join(CORPUS).split()
TEXTS = [" ".join(random.Random(n).choices(WORDS, k=n)) for n in (1, 2, 14, 15, 40, 63, 70)]
LONG = " ".join(WORDS * 200)
DIVIDED = {"tensor_parallel_size": 3, "kernels": "portable", "max_num_batched_tokens": 7}


class Pooled:
    def __init__(self, folder, driver):
        checkpoint, self.driver = Checkpoint.open(folder), driver
        chat = ChatFormat.load(folder, checkpoint.tokenizer, None)
        self.processor = PoolingProcessor(checkpoint.spec, checkpoint.tokenizer, chat)

    def options(self, kept=-1):
        return PoolingOptions(self.driver.engine.limits, SamplingParams(), kept)

    def vectors(self, requests):
        outputs = self.driver.run(*requests)
        assert [output.error for output in outputs] == [None] * len(requests)
        return [output.vector for output in outputs]

    def embed(self, texts, kept=-1):
        vectors = self.vectors(self.processor.to_embed(texts, self.options(kept), "input"))
        return np.stack(list(map(self.processor.embedding, vectors)))

    def score(self, queries, documents):
        requests = self.processor.to_score(queries, documents, self.options(), "documents")
        return self.processor.scores(self.vectors(requests), len(documents))


@contextmanager
def pooling(folder, **settings):
    with driving(folder, **settings) as driver:
        yield Pooled(folder, driver)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {}),
        (
            "bert",
            {"mode": "cls", "dense": 33, "prompts": {"a": "tea: "}, "default_prompt_name": "a"},
        ),
        ("xlm-roberta", {"mode": ("max", "mean_sqrt_len_tokens"), "normalises": False}),
        ("qwen3", {"mode": "lasttoken", "truncate_dim": 20}),
        ("qwen3", {"mode": "weightedmean", "dense": 10}),
    ],
    ids=str,
)
def test_embeddings_match_and_are_the_same_bits_in_any_batch_on_any_ranks(kind, settings, tmp_path):
    oracle, texts = write_embedder(kind, tmp_path, **settings), [*TEXTS, LONG, TEXTS[-1]]
    with pooling(tmp_path) as model:
        together = model.embed(texts)
        assert np.array_equal(np.concatenate([model.embed([text]) for text in texts]), together)
    np.testing.assert_allclose(together, oracle.encode(texts), atol=2e-5, rtol=1e-5)
    with pooling(tmp_path, **DIVIDED) as model:
        assert np.array_equal(model.embed(texts[::-1])[::-1], together)
    with pooling(tmp_path, kernels="reference") as model:
        np.testing.assert_allclose(model.embed(texts), together, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "is_causal"),
    [("bert", False), ("xlm-roberta", False), ("qwen3", False), ("qwen3", True)],
)
def test_scores_match_and_are_the_same_bits_on_any_ranks(kind, is_causal, tmp_path):
    oracle = write_reranker(kind, tmp_path, is_causal)
    pairs = [(query, document) for query in TEXTS[:3] for document in TEXTS[:4]]
    pairs += [] if is_causal else [(LONG, TEXTS[2]), (TEXTS[2], LONG), (LONG, LONG), ("", "")]
    with pooling(tmp_path) as model:
        scores = model.score(*zip(*pairs, strict=True))
        assert 0 < model.score(["tea"], [LONG])[0] < 1
    np.testing.assert_allclose(scores, oracle.predict(pairs), atol=1e-5)
    with pooling(tmp_path, pipeline_parallel_size=2, tensor_parallel_size=2) as model:
        assert model.score(*zip(*pairs, strict=True)) == scores


def test_an_embedder_that_was_saved_with_a_chat_template_uses_it(tmp_path):
    prompts = {"prompts": {"a": "Be brief."}, "default_prompt_name": "a"}
    oracle = write_embedder("qwen3", tmp_path, "lasttoken", template=PAIR_TEMPLATE, **prompts)
    with pooling(tmp_path) as model:
        np.testing.assert_allclose(model.embed(TEXTS[:4]), oracle.encode(TEXTS[:4]), atol=2e-5)


def test_a_decoder_shares_a_prefix_only_within_a_salt(tmp_path):
    write_embedder("qwen3", tmp_path, mode="lasttoken")
    with pooling(tmp_path) as model:

        def cached(salt):
            options = replace(model.options(), cache_salt=salt)
            (output,) = model.driver.run(*model.processor.to_embed(TEXTS[-2:-1], options, "input"))
            return output.cached_tokens > 0

        assert list(map(cached, "aab")) == [False, True, False]


def test_an_input_is_cut_only_if_that_is_asked_and_keeps_its_special_tokens(tmp_path):
    oracle = write_embedder("bert", tmp_path)
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=16)
    with pooling(tmp_path) as model:
        assert model.embed(["tea " * 14], kept=None).shape == (1, 72)
        for text in "tea " * 15, LONG, " " * 10**5 + LONG, [5] * 17:
            with pytest.raises(ContextLengthError, match=r"input\[1\] is too long.* 16 tokens"):
                model.embed(["tea", text], kept=None)
        assert np.array_equal(model.embed(["tea " * 15], kept=5), model.embed(["tea " * 3]))
        (whole,) = model.processor.to_embed(["tea " * 9], model.options(), "input")
        assert np.array_equal(model.embed([whole.prompt], kept=5), model.embed(["tea " * 3]))
        cosines = oracle.similarity(oracle.encode(TEXTS[:1]), oracle.encode(TEXTS[:3]))[0]
        np.testing.assert_allclose(model.score(TEXTS[:1], TEXTS[:3]), cosines, atol=1e-5)
    with pooling(tmp_path, max_model_len=200) as model:
        np.testing.assert_allclose(model.embed([LONG]), oracle.encode([LONG]), atol=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "activation_function"),
        ("config.json", {"is_causal": False}, "is_causal must be true"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused_by_name(tmp_path, file, changes, cause):
    write_embedder("qwen3", tmp_path, dense=8)
    edit_json(tmp_path / file, **changes)
    with pytest.raises(StartupError, match=cause):
        Checkpoint.open(tmp_path)


def test_other_modules_and_several_labels_are_refused(tmp_path):
    write_base("bert", tmp_path, transformers.AutoModelForSequenceClassification, num_labels=3)
    with pytest.raises(StartupError, match="3 labels"):
        Checkpoint.open(tmp_path)
    modules = [{"path": "", "type": "a.Transformer"}, {"path": "1_Dense", "type": "a.Dense"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match="cannot be run: transformer, dense"):
        Checkpoint.open(tmp_path)

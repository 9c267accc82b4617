"""Released embedders and a reranker on one server, through real clients."""

import json
import subprocess

import cohere
import numpy as np
import openai
import pytest
import yaml
from sentence_transformers import CrossEncoder, SentenceTransformer

from lockstep import LLM, LockstepError, PoolingParams
from lockstep.engine.checkpoint.locate import locate
from support.servers import LOCKSTEP, serving
from support.traffic import metric

pytestmark = pytest.mark.cluster

MODELS = {
    "mini": "sentence-transformers/all-MiniLM-L6-v2",
    "e5": "intfloat/e5-small-v2",
    "ranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "How is tea made?"
TEXTS = ["The bridge is made of stone.", "Boil water, and steep the leaves.", "Ünïcode 茶 🍵", ""]
LONG = "The old bridge is made of stone. " * 100


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    models = [
        {"model": it, "served_model_name": name, "device": "cpu"} for name, it in MODELS.items()
    ]
    (config := tmp_path_factory.mktemp("pooled") / "config.yaml").write_text(
        yaml.dump({"version": 2, "models": models})
    )
    with serving(f"--config={config}") as server:
        yield server


def embed(server, texts, model="mini", **fields):
    reply = server.client.embeddings.create(model=model, input=texts, extra_body=fields)
    return np.array([each.embedding for each in reply.data], np.float32)


@pytest.mark.parametrize("name", ["mini", "e5"])
def test_embeddings_are_those_of_sentence_transformers_in_every_form(pooled, name):
    oracle = SentenceTransformer(str(locate(MODELS[name])))
    ours = embed(pooled, [*TEXTS, LONG], name, truncate_prompt_tokens=-1)
    np.testing.assert_allclose(ours, oracle.encode([*TEXTS, LONG]), atol=1e-4)
    ids = pooled.http.post("/tokenize", json={"model": name, "prompt": TEXTS[0]}).json()["tokens"]
    for form in TEXTS[0], ids, [ids]:
        assert np.array_equal(embed(pooled, form, name), ours[:1])
    assert np.array_equal(embed(pooled, TEXTS, name, encoding_format="float"), ours[:4])
    cut = oracle.encode(TEXTS, truncate_dim=100, normalize_embeddings=True)
    np.testing.assert_allclose(embed(pooled, TEXTS, name, dimensions=100), cut, atol=1e-4)


def test_both_of_cohere_s_clients_get_the_cross_encoder_s_ranking(pooled):
    expected = CrossEncoder(str(locate(MODELS["ranker"]))).rank(QUERY, TEXTS, top_k=3)
    for client in cohere.Client, cohere.ClientV2:
        ask = client("unused", base_url=pooled.url).rerank
        results = ask(model="ranker", query=QUERY, documents=TEXTS, top_n=3).results
        assert [each.index for each in results] == [each["corpus_id"] for each in expected]
        scores = [each["score"] for each in expected]
        assert [each.relevance_score for each in results] == pytest.approx(scores, abs=1e-4)
    with pytest.raises(cohere.BadRequestError, match=r"documents\[1\] is too long"):
        ask(model="ranker", query=QUERY, documents=["a", LONG])
    assert ask(model="ranker", query=QUERY, documents=[LONG], max_tokens_per_doc=4096).results


def test_of_two_very_long_texts_the_longer_keeps_the_odd_token(pooled):
    pairs = [("boat " * 9000, "ship " * 8000), ("boat " * 8000, "ship " * 9000)]
    body = dict(zip(["queries", "documents"], zip(*pairs, strict=True), strict=True))
    reply = pooled.http.post(
        "/score", json=body | {"model": "ranker", "truncate_prompt_tokens": -1}
    )
    expected = CrossEncoder(str(locate(MODELS["ranker"]))).predict(pairs)
    assert [each["score"] for each in reply.json()["data"]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["ranker", "mini"])
def test_every_route_gives_the_same_scores(pooled, name):
    def post(route, **fields):
        return pooled.http.post(route, json={"model": name} | fields).raise_for_status().json()

    scores = [it["score"] for it in post("/score", text_1=QUERY, text_2=TEXTS)["data"]]
    paired = post("/v1/score", queries=[QUERY] * 4, documents=TEXTS)
    assert [each["score"] for each in paired["data"]] == scores
    ranked = post("/rerank", query=QUERY, documents=[{"text": text} for text in TEXTS])["results"]
    assert [(it["relevance_score"], it["document"]["text"]) for it in ranked] == sorted(
        zip(scores, TEXTS, strict=True), reverse=True
    )
    assert ranked[0]["index"] == 1


@pytest.mark.parametrize(
    ("route", "fields", "param", "words"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1]", "256 tokens"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "input_type", "before the text"),
        ("/v1/rerank", {"model": "ranker", "query": LONG, "documents": "a"}, "query", "too long"),
        ("/v1/embeddings", {"input": []}, "input", "at least 1"),
        ("/v1/embeddings", {"input": ["a"] * 4097}, "input", "at most 4096"),
        ("/v1/embeddings", {"input": [40_000]}, "input", "ids run from 0 to 30521"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions", "from 1 to 384"),
        (
            "/v1/embeddings",
            {"input": "a", "truncate_prompt_tokens": 2},
            "truncate_prompt_tokens",
            "no room",
        ),
        ("/v1/embeddings", {"input": "a", "model": "ranker"}, "model", "at /v1/rerank"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["a"] * 3}, "documents", "2 queries"),
        ("/v1/chat/completions", {"messages": "a"}, "model", "at /v1/embeddings"),
        ("/v1/completions", {"prompt": "a", "model": "ranker"}, "model", "cannot generate"),
    ],
)
def test_a_bad_call_is_told_what_would_do(pooled, route, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        pooled.client.post(route.removeprefix("/v1"), body=fields, cast_to=object)
    assert refusal.value.param == param


def test_usage_is_reported_and_counted(pooled):
    before = metric(pooled, "vllm:prompt_tokens_total", model_name="mini")
    assert pooled.client.embeddings.create(model="mini", input=["a", "a b"]).usage.total_tokens == 7
    assert metric(pooled, "vllm:prompt_tokens_total", model_name="mini") == before + 7


def test_a_batch_and_a_script_get_the_server_s_bits(pooled, tmp_path):
    calls = {
        "/v1/embeddings": {"model": "mini", "input": TEXTS, "dimensions": 50},
        "/v1/score": {"model": "mini", "text_1": QUERY, "text_2": TEXTS},
        "/v1/rerank": {"model": "ranker", "query": QUERY, "documents": TEXTS},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": it}) for url, it in calls.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    command = [LOCKSTEP, "batch", "in.jsonl", "out.jsonl", pooled.url]
    subprocess.run(command, cwd=tmp_path, check=True)
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    bodies = {each["custom_id"]: each["response"]["body"] for each in records}
    assert bodies["/v1/rerank"]["results"][0]["index"] == 1

    with LLM(MODELS["mini"], task="embed", tensor_parallel_size=2, device="cpu") as llm:
        embedded = llm.embed(TEXTS, pooling_params=PoolingParams(dimensions=50))
        assert [each.outputs.embedding for each in embedded] == [
            each["embedding"] for each in bodies["/v1/embeddings"]["data"]
        ]
        assert [each.outputs.score for each in llm.score(QUERY, TEXTS)] == [
            each["score"] for each in bodies["/v1/score"]["data"]
        ]
        with pytest.raises(LockstepError, match="normalize must be bool"):
            llm.embed("a", pooling_params=PoolingParams(normalize="false"))
        with pytest.raises(LockstepError, match="use embed or score"):
            llm.generate("a")

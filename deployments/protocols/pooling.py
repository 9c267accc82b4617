"""Embeddings as OpenAI has them, reranking as Cohere and Jina have it, and vLLM's scoring."""

import asyncio
from base64 import b64encode
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, model_validator
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.http.access import caller_of
from lockstep.deployments.http.bodies import json_response, read_body
from lockstep.deployments.http.json_writing import LazyList
from lockstep.deployments.protocols.body import Body, Json
from lockstep.engine.errors import RequestError
from lockstep.engine.pooling import PoolingOptions
from lockstep.engine.request import Request, SamplingParams, Task, TokenId

MAX_INPUTS = 4096

_SCORE_SPELLINGS = {"text_1": "queries", "text_2": "documents"}


def _listed(value: Any) -> Any:
    """One text, or one list of ids, is a list of one."""
    is_ids = isinstance(value, list) and value and type(value[0]) is int
    return [value] if isinstance(value, str) or is_ids else value


def _text_of(document: Any) -> Any:
    is_wrapped = isinstance(document, dict) and document.keys() == {"text"}
    return document["text"] if is_wrapped else document


Ids = Annotated[list[Annotated[TokenId, Field(strict=True)]], Field(fail_fast=True)]
Texts = Annotated[
    list[Annotated[str, BeforeValidator(_text_of)]],
    Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]


class _PoolingBody(Body):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["right"] = "right"
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str = Field("", max_length=1024)

    def options(self, model: ServedModel, **own: Any) -> PoolingOptions:
        params, kept = SamplingParams(priority=self.priority), self.truncate_prompt_tokens
        return PoolingOptions(model.limits, params, kept, cache_salt=self.cache_salt, **own)


class EmbeddingsBody(_PoolingBody):
    input: Annotated[
        list[str | Ids],
        Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True),
        BeforeValidator(_listed, json_schema_input_type=str | list[str] | Ids | list[Ids]),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    add_special_tokens: bool = True
    # vLLM's, for other ways to pack the numbers.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"

    async def answer(self, model: ServedModel) -> Json:
        pooling = model.pooling
        options = self.options(model, add_special_tokens=self.add_special_tokens)
        pooling.check_dimensions(self.dimensions)
        requests = await asyncio.to_thread(pooling.to_embed, self.input, options, "input")

        def entry(index: int, vector: bytes) -> Json:
            values = pooling.embedding(vector, self.dimensions, self.normalize)
            is_packed = self.encoding_format == "base64"
            embedding = b64encode(values.tobytes()).decode() if is_packed else values.tolist()
            return {"object": "embedding", "index": index, "embedding": embedding}

        entries = map(entry, range(len(requests)), await model.pool(requests))
        return _envelope("embd", model, requests) | {"object": "list", "data": LazyList(entries, 4)}


class _ScoringBody(_PoolingBody):
    documents: Texts
    max_tokens_per_doc: int | None = Field(None, ge=1)
    use_activation: bool = True

    async def scores(
        self, model: ServedModel, queries: list[str]
    ) -> tuple[list[float], list[Request]]:
        pooling, documents = model.pooling, self.documents
        options = self.options(model, max_document_tokens=self.max_tokens_per_doc)
        if self.max_tokens_per_doc and self.truncate_prompt_tokens is None:
            options = replace(options, truncate_prompt_tokens=-1)  # Cohere has no other field
        requests = await asyncio.to_thread(
            pooling.to_score, queries, documents, options, "documents"
        )
        vectors = await model.pool(requests)
        scores = await asyncio.to_thread(
            pooling.scores, vectors, len(documents), self.use_activation
        )
        return scores, requests


class ScoreBody(_ScoringBody):
    queries: Texts

    @model_validator(mode="before")
    @classmethod
    def _in_one_spelling(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for old, new in _SCORE_SPELLINGS.items():
            if fields.get(old) is not None and fields.get(new) is not None:
                raise RequestError(f"give either {old} or {new}", old)
        return {_SCORE_SPELLINGS.get(key, key): it for key, it in fields.items() if it is not None}

    async def answer(self, model: ServedModel) -> Json:
        scores, requests = await self.scores(model, self.queries)
        data = ({"object": "score", "index": at, "score": it} for at, it in enumerate(scores))
        return _envelope("score", model, requests) | {"object": "list", "data": LazyList(data)}


class RerankBody(_ScoringBody):
    query: str
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = True
    # Cohere's, for documents that are records, or that it splits.
    rank_fields: list[Literal["text"]] = Field([])
    max_chunks_per_doc: Literal[1] = 1

    async def answer(self, model: ServedModel) -> Json:
        scores, requests = await self.scores(model, [self.query])
        ranked = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        results = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index in ranked[: self.top_n or None]
        )
        return _envelope("rerank", model, requests) | {"results": LazyList(results)}


def _envelope(kind: str, model: ServedModel, requests: list[Request]) -> Json:
    tokens = sum(len(request.prompt) for request in requests)
    return {
        "id": f"{kind}-{model.request_context.id}",
        "model": model.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


_ROUTES: dict[str, tuple[type[EmbeddingsBody | RerankBody | ScoreBody], Task]] = {
    "/v1/embeddings": (EmbeddingsBody, "embed"),
    **dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], (RerankBody, "score")),
    **dict.fromkeys(["/score", "/v1/score"], (ScoreBody, "score")),
}


def pooling_routes() -> list[Route]:
    async def pool(schema: type[BaseModel], task: Task, request: HttpRequest) -> Response:
        body = await read_body(request, schema)
        assert isinstance(body, EmbeddingsBody | RerankBody | ScoreBody)
        model = await caller_of(request).model(body.model, task)
        model.check_rates()
        return await json_response(await body.answer(model))

    return [
        Route(path, partial(pool, *served), methods=["POST"], name=served[1])
        for path, served in _ROUTES.items()
    ]

"""What `LLM` returns, in vLLM's shapes."""

from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from lockstep.engine.request import Request, Token
from lockstep.engine.text.reply import Delta, Reply
from lockstep.engine.text.tokenizer import Tokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int | None  # only among the alternatives
    decoded_token: str


@dataclass
class CompletionOutput:
    """One reply to a prompt."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None
    seed: int

    @classmethod
    def of(cls, reply: Reply, whole: Delta, tokenizer: Tokenizer) -> Self:
        request = reply.request
        is_scored = request.params.logprobs is not None
        return cls(
            request.choice,
            whole.text,
            list(whole.tokens.ids),
            reply.logprob if is_scored else None,
            [logprobs_of(token, tokenizer) for token, _ in whole.tokens] if is_scored else None,
            whole.finish_reason,
            whole.stop_reason,
            request.params.seed,
        )


@dataclass
class RequestOutput:
    """A prompt and its replies."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


_Pooled = TypeVar("_Pooled", EmbeddingOutput, ScoringOutput)


@dataclass
class PoolingRequestOutput(Generic[_Pooled]):
    """An input, and its embedding or its score."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: _Pooled
    finished: bool = True

    @classmethod
    def of(cls, request: Request, outputs: _Pooled) -> Self:
        return cls(request.id, request.prompt, outputs)


def logprobs_of(token: Token, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token first, and then its alternatives."""
    ranks = {token.id: token.rank or None} | {
        it.id: rank for rank, it in enumerate(token.alternatives, 1)
    }
    scores = {token.id: token.logprob or 0.0} | dict(token.alternatives)
    return {
        each: Logprob(score, ranks[each], tokenizer.bytes_of(each).decode(errors="replace"))
        for each, score in scores.items()
    }

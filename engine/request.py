"""The one request type, which every protocol builds, and the output that it streams back."""

import secrets
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, field_validator

MAX_TOP_LOGPROBS = 100
MAX_BIASES = 4096
MAX_ALLOWED_TOKENS = 65_536
MAX_BEAM_WIDTH = 64

StopString = Annotated[str, StringConstraints(min_length=1, max_length=1024)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
TokenId = Annotated[int, Field(gt=-(2**63), lt=2**63)]
Bias = Annotated[float, Field(ge=-100, le=100)]
BeamWidth = Annotated[int, Field(ge=1, le=MAX_BEAM_WIDTH)]
LengthPenalty = Annotated[float, Field(ge=-10, le=10)]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


def fresh_seed() -> int:
    """A seed short enough for a JavaScript client, which reads JSON numbers as doubles."""
    return secrets.randbits(53)


def fresh_id() -> str:
    return secrets.token_hex(12)


class SamplingSettings(BaseModel):
    """The settings that every protocol spells alike."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: TokenCount | None = None  # None runs to the end of the context
    min_tokens: TokenCount = 0
    temperature: float = Field(1.0, ge=0, le=1000)
    top_k: int = Field(0, ge=-1, lt=2**31)  # 0 and -1 keep every token
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int = Field(default_factory=fresh_seed, ge=-(2**63), lt=2**64)
    repetition_penalty: float = Field(1.0, ge=0.001, le=1000)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[TokenId, Bias] = {}
    ignore_eos: bool = False
    stop_token_ids: list[TokenId] = Field([], max_length=1024, fail_fast=True)
    bad_token_ids: list[TokenId] = Field([], max_length=MAX_BIASES, fail_fast=True)
    bad_words: list[StopString] = Field([], max_length=256, fail_fast=True)
    allowed_token_ids: (
        Annotated[list[TokenId], Field(min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True)]
        | None
    ) = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)  # the lowest leaves the queue first

    # These act on text, outside the engine's loop.
    stop: list[StopString] = Field([], max_length=256, fail_fast=True)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    @field_validator("seed")
    @classmethod
    def _minus_one_means_fresh(cls, seed: int) -> int:
        return fresh_seed() if seed == -1 else seed

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_before_checking_each(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"at most {MAX_BIASES} tokens can be biased, not {len(biases)}")
        return biases


class SamplingParams(SamplingSettings):
    """All that decides a request's tokens, but for its prompt."""

    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    grammar: str | None = None  # in llguidance's notation
    shown_control_ids: list[int] = []  # in the text despite skip_special_tokens
    beam_width: BeamWidth = 1  # above 1, choice i is the i-th best reply that a search finds
    length_penalty: LengthPenalty = 1.0  # ranks a search's replies, by score / length ** this

    @property
    def reads_reply(self) -> bool:
        """Whether the tokens that may come next depend on the text so far."""
        return bool(self.bad_words or self.grammar)


class Image(NamedTuple):
    """A picture in a prompt. Each of its tiles stands for `rows * columns` tokens in a run."""

    content: bytes  # its file
    digest: bytes  # of that
    starts: tuple[int, ...]  # each tile's first position
    rows: int
    columns: int


@dataclass(frozen=True)
class Request:
    """One choice for one prompt. With its `generated` tokens, it resumes on any engine.

    A model that pools answers it with a vector, and reads none of its `params` but the priority.
    """

    prompt: list[int]
    params: SamplingParams
    choice: int = 0
    generated: list[int] = field(default_factory=list)
    cache_salt: str = ""
    id: str = field(default_factory=fresh_id)
    key_name: str = ""  # of its API key. Keys share the slots evenly
    second_segment: int = 0  # in a pair of texts, the first position whose token type is 1
    images: tuple[Image, ...] = ()
    image_features: tuple[Any, ...] = ()  # a tensor for each image, which the engine adds
    adapter: str = ""  # the digest of a LoRA adapter
    weight_version: str = ""  # of its latest output, once it has had one
    # A reply to check, and not to write. What would have been drawn in each place comes back as
    # `prompt_tokens`, up to the first that differs.
    claimed: list[int] = field(default_factory=list)
    prefill: "RemotePrefill | None" = None

    @property
    def prefix_salt(self) -> str:
        """What must be equal, beside tokens and images, for a cached prefix to be shared."""
        return f"{self.adapter}/{self.cache_salt}"


class RemotePrefill(NamedTuple):
    """Where a prefill replica listens, and how many uncached tokens make it worth asking."""

    host: str
    port: int
    key: bytes
    threshold: int


def number_repeats(requests: list[Request]) -> list[Request]:
    """Make each repeat of a prompt and seed a further choice, with a reply of its own.

    A repeated search finds the same beams, so its choices stay as they are.
    """
    seen: Counter[tuple[int, int]] = Counter()
    prompts = {id(request.prompt): request.prompt for request in requests}  # choices share one
    numbers: dict[tuple[int, ...], int] = {}
    number_of = {at: numbers.setdefault(tuple(each), len(numbers)) for at, each in prompts.items()}
    numbered = []
    for request in requests:
        key = (request.params.seed, number_of[id(request.prompt)])
        choice = request.choice if request.params.beam_width > 1 else seen[key]
        numbered.append(replace(request, choice=choice, id=fresh_id()))
        seen[key] += 1
    return numbered


class Candidate(NamedTuple):
    id: int
    logprob: float


class Token(NamedTuple):
    """A token. Its log-probabilities are of the kind that `logprobs_mode` names."""

    id: int
    logprob: float | None = None
    alternatives: tuple[Candidate, ...] = ()
    rank: int = 0  # from 1, for the likeliest, if it has a log-probability and is no beam's


Task = Literal["generate", "embed", "score"]
FinishReason = Literal["stop", "length", "abort"]


@dataclass(slots=True)
class Output:
    """What a request has gained since its previous output."""

    request_id: str
    tokens: list[Token] = field(default_factory=list)
    prompt_tokens: list[Token] = field(default_factory=list)  # scored, from the second token on
    cached_tokens: int = 0
    queued_s: float = field(default=0.0, compare=False)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    vector: bytes = b""  # float32, from a model that pools
    weight_versions: tuple[str, ...] = field(default=(), compare=False)  # that made it, in order

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def is_empty(self) -> bool:
        return not (self.tokens or self.prompt_tokens or self.is_last)

    @property
    def entries(self) -> int:
        """Its tokens and their alternatives."""
        runs = filter(None, (self.prompt_tokens, self.tokens))
        return sum(len(run) * (1 + len(run[0].alternatives)) for run in runs)

    def split_off(self, entries: int) -> "Output":
        """Remove and return up to so many `entries`, the prompt's first. The end stays."""
        piece = Output(self.request_id, [], [], self.cached_tokens, self.queued_s)
        piece.weight_versions = self.weight_versions
        run, taken = (
            (self.prompt_tokens, piece.prompt_tokens)
            if self.prompt_tokens
            else (self.tokens, piece.tokens)
        )
        taken += run[: entries // (1 + len(run[0].alternatives))]
        del run[: len(taken)]
        return piece

    def extend(self, later: "Output") -> None:
        self.tokens += later.tokens
        self.prompt_tokens += later.prompt_tokens
        self.finish_reason, self.error = later.finish_reason, later.error
        self.weight_versions = joined_versions(self.weight_versions, later.weight_versions)


def joined_versions(earlier: tuple[str, ...], later: tuple[str, ...]) -> tuple[str, ...]:
    return earlier + tuple(each for each in later if each not in earlier[-1:])

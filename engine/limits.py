"""What a loaded model can take. The gateway checks requests against it, and so does the engine."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from lockstep.engine.errors import ContextLengthError, RequestError
from lockstep.engine.request import LogprobsMode, Request, SamplingParams, Task

# What clients send for "greedy" or for "off".
_ASKING_FOR_NO_SAMPLING = {
    "temperature": (0, 1),
    "top_k": (-1, 0, 1),
    "top_p": (0, 1),
    "min_p": (0,),
}


@dataclass(frozen=True)
class ModelLimits:
    """A model's vocabulary, context and end tokens, and what it does."""

    vocabulary_size: int
    max_model_len: int
    end_tokens: frozenset[int]
    task: Task = "generate"
    takes_images: bool = False
    unbroken: Literal["prompts", "images"] | None = None  # what no chunk may end inside
    adapter_slots: int = 0
    max_lora_rank: int = 0
    logprobs_mode: LogprobsMode = "raw_logprobs"

    def can(self, task: Task) -> bool:
        """A model that embeds can also score, by cosine."""
        return task == self.task or (task, self.task) == ("score", "embed")

    def stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        named = frozenset(params.stop_token_ids)
        return named if params.ignore_eos else named | self.end_tokens

    def final_length(self, request: Request) -> int:
        """The length of prompt and reply together if nothing stops the reply early."""
        max_tokens = request.params.max_tokens if self.task == "generate" else 1  # its vector
        return self.max_model_len if max_tokens is None else len(request.prompt) + max_tokens

    def check(
        self, request: Request, prompt_field: str = "prompt", sibling_passed: bool = False
    ) -> None:
        """Refuse what the model cannot take. The ids of a sibling that has passed are not read."""
        params, length, limit = request.params, len(request.prompt), self.max_model_len
        if length == 0:
            purpose = "continue from" if self.task == "generate" else self.task
            raise RequestError(f"{prompt_field} has no tokens to {purpose}", prompt_field)
        if request.images and not self.takes_images:
            raise RequestError("this model takes no images", prompt_field)
        if self.task != "generate":
            self.check_length(length, prompt_field)
            self.check_ids(request.prompt, prompt_field)
            return
        if length > limit or (length == limit and params.max_tokens != 0):
            raise ContextLengthError(
                f"the prompt has {length} tokens, which leaves no room for a reply: "
                f"this model's maximum context length is {limit} tokens",
                prompt_field,
            )
        room = self.final_length(request) - length
        if length + room > limit:
            raise ContextLengthError(
                f"the prompt's {length} tokens and max_tokens of {room} make {length + room}: "
                f"this model's maximum context length is {limit} tokens",
                "max_tokens",
            )
        if params.min_tokens > room:
            raise RequestError(
                f"min_tokens is {params.min_tokens}, but the reply can have at most {room} tokens",
                "min_tokens",
            )
        if params.grammar and (params.min_tokens or params.ignore_eos):
            field = "min_tokens" if params.min_tokens else "ignore_eos"
            raise RequestError(
                f"{field} cannot go with structured output, which decides the end", field
            )
        if params.beam_width > 1:
            self._check_search(request)
        self.check_ids(request.generated, "generated")
        self.check_ids(request.claimed, "token_ids")
        if len(request.claimed) > room:
            raise RequestError(f"token_ids can have at most {room} tokens", "token_ids")
        if sibling_passed:
            return
        self.check_ids(request.prompt, prompt_field)
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.stop_token_ids, "stop_token_ids")
        self.check_ids(params.bad_token_ids, "bad_token_ids")
        self.check_ids(params.allowed_token_ids or (), "allowed_token_ids")

    def check_length(self, length: int, field: str) -> None:
        """Of an input to pool, which may fill the context."""
        if length > self.max_model_len:
            raise ContextLengthError(
                f"{field} is too long: this model's maximum context length is "
                f"{self.max_model_len} tokens. To have it cut, send truncate_prompt_tokens: -1",
                field,
            )

    def check_ids(self, ids: Collection[int], field: str) -> None:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < self.vocabulary_size:
                raise RequestError(
                    f"{field} holds the token id {extreme}, "
                    f"but this model's ids run from 0 to {self.vocabulary_size - 1}",
                    field,
                )

    def _check_search(self, request: Request) -> None:
        params, width = request.params, request.params.beam_width
        if params.grammar:
            raise RequestError("beam search cannot go with structured output", "beam_width")
        if request.claimed:
            raise RequestError("one prefill cannot verify a beam search", "beam_width")
        if params.logprobs is not None and self.logprobs_mode != "raw_logprobs":
            raise RequestError(f"beam search cannot report {self.logprobs_mode}", "beam_width")
        if not 0 <= request.choice < width:
            raise RequestError(
                f"beam_width is {width}, so a prompt has at most {width} replies, "
                f"but {request.choice + 1} were asked for",
                "beam_width",
            )
        for field, values in _ASKING_FOR_NO_SAMPLING.items():
            if getattr(params, field) not in values:
                raise RequestError(
                    f"{field} is {getattr(params, field)}, but beam search does not sample: "
                    "leave it out",
                    field,
                )

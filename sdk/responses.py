"""What `pipeline()` returns."""

from dataclasses import dataclass, field
from itertools import chain, cycle
from typing import Literal

from lockstep.engine.request import FinishReason


@dataclass
class Response:
    """A whole reply, or in a stream, what is new. The two counts are totals either way."""

    text: str
    generate_token_len: int
    input_token_len: int
    finish_reason: FinishReason | Literal["error"] | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None
    index: int = 0
    seed: int | None = None
    error: str | None = None  # why this prompt alone has no reply

    @property
    def session_id(self) -> int:
        """The older name of `index`."""
        return self.index

    def extend(self, later: "Response") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        self.generate_token_len = later.generate_token_len
        self.finish_reason, self.error = later.finish_reason, later.error


@dataclass
class Session:
    """A conversation that `Pipeline.chat` carries on."""

    history: list[tuple[str, str]] = field(default_factory=list)  # each prompt, and its reply
    response: Response | None = None  # the latest

    def messages_with(self, prompt: str) -> list[dict[str, str]]:
        texts = [*chain.from_iterable(self.history), prompt]
        roles = cycle(["user", "assistant"])
        return [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]

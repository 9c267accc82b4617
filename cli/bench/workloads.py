"""The fixed workloads, and what a run of one measures."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import median
from typing import Any

# Ordinary tokens in any vocabulary of at least this size: past the control and byte tokens.
_PROMPT_IDS = range(1000, 10_000)


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    prompt_tokens: int
    output_tokens: int
    period: int | None = None  # the prompt repeats a passage this long, so a model goes on copying
    neighbour: str | None = None  # a costly request that runs meanwhile, and is not timed
    models: tuple[str, ...] = ()  # that the clients ask for in turn, if not the server's first

    @property
    def context_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def beside(self, neighbour: str) -> "Workload":
        return replace(self, name=f"{self.name} beside {neighbour}", neighbour=neighbour)

    def prompts(self) -> list[list[int]]:
        """Random prompts: fresh each time, so that no prefix cache flatters a server."""
        length = self.period or self.prompt_tokens
        passages = (random.choices(_PROMPT_IDS, k=length) for _ in range(self.clients))
        return [list(islice(cycle(passage), self.prompt_tokens)) for passage in passages]

    @property
    def counted_tokens(self) -> int:
        """Tokens written, or tokens read by a workload that does little but read."""
        reads = self.output_tokens == 1 or self.prompt_tokens > 100 * self.output_tokens
        return self.clients * (self.prompt_tokens if reads else self.output_tokens)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", clients=1, prompt_tokens=32, output_tokens=128),
        Workload("batch", clients=16, prompt_tokens=128, output_tokens=128),
        Workload("prefill", clients=1, prompt_tokens=1024, output_tokens=1),
        Workload("long", clients=1, prompt_tokens=8000, output_tokens=32),
        Workload("copy", clients=1, prompt_tokens=192, output_tokens=128, period=60),
    )
}
USUAL_WORKLOADS = ["single", "batch", "prefill"]


def streams(clients: int) -> Workload:
    """One point of a sweep."""
    return Workload(f"streams-{clients}", clients, prompt_tokens=32, output_tokens=64)


@dataclass(frozen=True)
class Timing:
    """One client's clock readings, in seconds."""

    sent: float
    first_token: float
    last_token: float


@dataclass(frozen=True)
class Measurement:
    first_token_ms: float
    inter_token_ms: float | None
    tokens_per_s: float

    @classmethod
    def of(cls, workload: Workload, timings: list[Timing]) -> "Measurement":
        elapsed = max(each.last_token for each in timings) - min(each.sent for each in timings)
        gaps = workload.output_tokens - 1
        writing = median(each.last_token - each.first_token for each in timings)
        return cls(
            first_token_ms=1000 * median(each.first_token - each.sent for each in timings),
            inter_token_ms=1000 * writing / gaps if gaps else None,
            tokens_per_s=workload.counted_tokens / elapsed,
        )

    @classmethod
    def median_of(cls, rounds: list["Measurement"]) -> "Measurement":
        gaps = [each.inter_token_ms for each in rounds if each.inter_token_ms is not None]
        return cls(
            first_token_ms=median(each.first_token_ms for each in rounds),
            inter_token_ms=median(gaps) if gaps else None,
            tokens_per_s=median(each.tokens_per_s for each in rounds),
        )


def _slow_grammar() -> dict[str, Any]:
    """Each `e` may be the one that counts, so no state recurs and every mask is found afresh."""
    distance = random.randrange(300, 500)  # nor is the grammar itself remembered
    return {"structured_outputs": {"regex": rf"[\w ]*e[\w ]{{{distance}}}\."}}


def _wide_search() -> dict[str, Any]:
    return {"use_beam_search": True, "n": 16, "ignore_eos": True}


NEIGHBOURS: dict[str, Callable[[], dict[str, Any]]] = {
    "grammar": _slow_grammar,
    "beams": _wide_search,
}


def neighbour_body(name: str, max_tokens: int) -> dict[str, Any]:
    return {"prompt": "Once upon a time", "max_tokens": max_tokens, **NEIGHBOURS[name]()}

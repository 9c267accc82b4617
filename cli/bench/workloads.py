"""The fixed workloads, and what a run of one measures."""

import random
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace
from itertools import cycle, islice, pairwise
from statistics import median
from typing import Any

# Ordinary tokens in any vocabulary of at least this size: past the control and byte tokens.
_PROMPT_IDS = range(1000, 10_000)
# Unless it is asked for: a model tends to loop on a random prompt, which would flatter it.
NO_SPECULATION = {"prompt_lookup": False, "mtp": False}


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    prompt_tokens: int
    output_tokens: int
    period: int | None = None  # the prompt repeats a passage this long, so a model goes on copying
    neighbour: str | None = None  # a costly request that runs meanwhile, and is not timed
    models: tuple[str, ...] = ()  # that the clients ask for in turn, if not the server's first
    turns: int = 1  # more make it an agent's chat, whose lengths are only nominal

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
        Workload("agent", clients=4, prompt_tokens=4096, output_tokens=64, turns=6),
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
    worst_gap: float | None = None  # between two pieces of a stream
    tokens: int | None = None  # that it wrote, unless the workload fixes their number

    @classmethod
    def of_stream(cls, sent: float, arrivals: list[float], tokens: int | None = None) -> "Timing":
        worst_gap = max((later - earlier for earlier, later in pairwise(arrivals)), default=None)
        return cls(sent, arrivals[0], arrivals[-1], worst_gap, tokens)


@dataclass(frozen=True)
class Measurement:
    first_token_ms: float
    inter_token_ms: float | None
    tokens_per_s: float
    worst_gap_ms: float | None = None

    @classmethod
    def of(cls, workload: Workload, timings: list[Timing]) -> "Measurement":
        elapsed = max(each.last_token for each in timings) - min(each.sent for each in timings)
        gaps = [
            (each.last_token - each.first_token) / later
            for each in timings
            if (later := (each.tokens or workload.output_tokens) - 1)
        ]
        worst = [each.worst_gap for each in timings if each.worst_gap is not None]
        tokens = sum(each.tokens or 0 for each in timings) or workload.counted_tokens
        return cls(
            first_token_ms=1000 * median(each.first_token - each.sent for each in timings),
            inter_token_ms=1000 * median(gaps) if gaps else None,
            tokens_per_s=tokens / elapsed,
            worst_gap_ms=1000 * max(worst) if worst else None,
        )

    @classmethod
    def median_of(cls, rounds: list["Measurement"]) -> "Measurement":
        def of(figures: Iterable[float | None]) -> Any:
            known = [each for each in figures if each is not None]
            return median(known) if known else None

        return cls(*map(of, zip(*map(astuple, rounds), strict=True)))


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

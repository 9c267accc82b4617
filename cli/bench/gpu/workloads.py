"""The GPU benchmark's workloads, as requests that any engine can take, and what they cost."""

import random
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from lockstep.cli.bench.gpu.driver import Job, Times
from lockstep.engine.errors import LockstepError
from lockstep.engine.families.spec import ModelSpec

_ARRIVAL_PERIOD = 4  # in steps
_RECORDS = r'(\{"name": "[a-z ]{1,24}", "age": [0-9]{1,3}\}\n){64}'  # longer than any reply
_VALUE_BYTES = 2


class Step(NamedTuple):
    """A mean step: its time, and the least that any engine must read and compute in it."""

    seconds: float
    tokens: int
    read_bytes: float
    flops: float


@dataclass(frozen=True)
class Workload:
    streams: int
    prompt_tokens: int = 128
    output_tokens: int = 128
    long_prompt_tokens: int = 0  # of the first stream, if it is to be longer
    arriving_tokens: int = 0  # in a prompt that joins the streams every few steps
    top_p: float | None = None  # otherwise it is greedy
    has_grammar: bool = False

    def job(self, vocabulary_size: int) -> Job:
        """Its requests: fresh each time, so that no prefix cache flatters an engine."""
        settings = {
            "temperature": 0.0 if self.top_p is None else 1.0,
            "top_p": self.top_p or 1.0,
            "regex": _RECORDS if self.has_grammar else None,
        }
        streams = [(length, self.output_tokens, 0) for length in self._prompt_lengths]
        moments = range(1, self.output_tokens * 3 // 4, _ARRIVAL_PERIOD)
        arrivals = [(self.arriving_tokens, 1, after) for after in moments if self.arriving_tokens]
        return [
            settings
            | {
                "prompt": random.choices(range(1, vocabulary_size), k=length),
                "max_tokens": max_tokens,
                "after": after,
            }
            for length, max_tokens, after in streams + arrivals
        ]

    def step(self, spec: ModelSpec, times: Times) -> Step:
        """The time to a lone prompt's first token, or else between tokens while all streams run."""
        if self.output_tokens == 1:
            prompt = self.prompt_tokens
            return Step(times[0][0], prompt, *_cost(spec, [(0, prompt)]))
        streams, arrivals = times[: self.streams], times[self.streams :]
        if any(len(each) != self.output_tokens for each in streams):
            raise LockstepError("a reply ended early")
        start, end = max(each[0] for each in streams), min(each[-1] for each in streams)
        first, last = bisect_left(streams[0], start), bisect_right(streams[0], end) - 1
        if last <= first:
            raise LockstepError("the streams never ran together: the KV cache is too small")
        start, end, steps = streams[0][first], streams[0][last], last - first

        decoding = [(length + (first + last) // 2, 1) for length in self._prompt_lengths]
        plain, mixed = (_cost(spec, decoding + more) for more in ([], [(0, self.arriving_tokens)]))
        share = sum(start < each[0] <= end for each in arrivals) / steps
        costs = (fmean(pair, [1 - share, share]) for pair in zip(plain, mixed, strict=True))
        return Step((end - start) / steps, self.streams, *costs)

    @property
    def _prompt_lengths(self) -> list[int]:
        rest = [self.prompt_tokens] * (self.streams - 1)
        return [self.long_prompt_tokens or self.prompt_tokens, *rest]


WORKLOADS = {
    "decode-1": Workload(streams=1),
    "decode-64": Workload(streams=64),
    "decode-256": Workload(streams=256),
    "prefill": Workload(streams=1, prompt_tokens=4096, output_tokens=1),
    "mixed": Workload(streams=64, arriving_tokens=512),
    "long": Workload(streams=64, long_prompt_tokens=32_768),
    "long-mixed": Workload(streams=64, long_prompt_tokens=32_768, arriving_tokens=512),
    "top-p-1": Workload(streams=1, top_p=0.9),
    "top-p-64": Workload(streams=64, top_p=0.9),
    "grammar": Workload(streams=64, top_p=1.0, has_grammar=True),
}


def _cost(spec: ModelSpec, chunks: list[tuple[int, int]]) -> tuple[float, float]:
    """The bytes and FLOPs of a step, in which each chunk is a count of tokens after a past."""
    rows, matrices = sum(count for _, count in chunks), spec.matrices()
    head = spec.vocabulary_size * spec.hidden_size
    # Of a stack of experts, those that some row chooses, if all are as likely.
    weights = sum(each.size * (1 - (1 - each.used / each.copies) ** rows) for each in matrices)
    cached = spec.cached_bytes_per_token(float_bytes=1) * sum(map(sum, chunks))
    pairs = sum(count * past + count * (count + 1) / 2 for past, count in chunks)
    products = (
        rows * sum(each.used * each.outputs * each.inputs for each in matrices)
        + len(chunks) * head
        + pairs * 2 * sum(each.query_heads * each.head_size for each in spec.attention)
    )
    return _VALUE_BYTES * (weights + head + cached), 2 * products

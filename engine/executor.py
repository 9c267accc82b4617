"""Carries out a step on the leader, keeping one request's failure from the others.

The forward pass sees only token ids and positions, and takes any id. A request's settings reach
only the sampler, which runs on the leader alone, so a failure there leaves the ranks in step.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from lockstep.engine.errors import GenerationError
from lockstep.engine.parallel.channel import Channel
from lockstep.engine.request import Output, Token
from lockstep.engine.runner import Runner, Work
from lockstep.engine.sampler import Sampler
from lockstep.engine.scheduling.step import Chunk, Step
from lockstep.kernels.interface import NO_TOKEN

logger = logging.getLogger(__name__)


class Executor:
    def __init__(self, runner: Runner, sampler: Sampler, channel: Channel) -> None:
        self.runner = runner
        self.sampler = sampler
        self._channel = channel

    @torch.inference_mode()
    def execute(self, step: Step) -> list[Output]:
        """Return an output for each chunk. An exception means that the group itself is broken."""
        outputs = [Output(chunk.request.id) for chunk in step]
        for chunk, output in zip(step, outputs, strict=True):
            self._seat(chunk, output)

        ends = list(accumulate(chunk.span.stop - chunk.span.start for chunk in step))
        sampled = [index for index, chunk in enumerate(step) if chunk.samples]
        scored = [
            (index, chunk.scored[offset : offset + self.runner.max_logit_rows])
            for index, chunk in enumerate(step)
            for offset in range(0, len(chunk.scored), self.runner.max_logit_rows)
        ]
        projections = [
            [ends[index] - step[index].span.stop + position for position in positions]
            for index, positions in scored
        ]
        if sampled:
            projections.append([ends[index] - 1 for index in sampled])

        work = Work([chunk.span for chunk in step], projections)
        self._channel.announce(work)
        for number, logits in enumerate(self.runner.run(work, self.sampler.table.history)):
            if number < len(scored):
                index, positions = scored[number]
                with _failing_alone(outputs[index]):
                    tokens = self.sampler.score(logits, step[index], positions)
                    outputs[index].prompt_tokens += map(_checked, tokens)
            else:
                self._sample(logits, [step[i] for i in sampled], [outputs[i] for i in sampled])
        return outputs

    def close(self) -> None:
        """The followers take the closed channel as their dismissal."""
        self._channel.close()
        self.runner.decoder.group.leave()

    def _seat(self, chunk: Chunk, output: Output) -> None:
        if chunk.tokens_to_seat is None:
            return
        # Other requests may share the blocks computed from these, even if this one fails.
        tokens = torch.frombuffer(chunk.tokens_to_seat, dtype=torch.int32)
        self.sampler.table.history[chunk.span.seat, : len(tokens)] = tokens
        with _failing_alone(output):
            self.sampler.configure(chunk.span.seat, chunk.request)

    def _sample(self, logits: Tensor, chunks: list[Chunk], outputs: list[Output]) -> None:
        """Sample together. If that fails, sample one by one, which draws the same tokens."""
        try:
            tokens = list(map(_checked, self.sampler.sample(logits, chunks)))
        except Exception:
            for row, (chunk, output) in enumerate(zip(chunks, outputs, strict=True)):
                with _failing_alone(output):
                    output.tokens += map(_checked, self.sampler.sample(logits[row, None], [chunk]))
        else:
            for token, output in zip(tokens, outputs, strict=True):
                output.tokens.append(token)


def _checked(token: Token) -> Token:
    if token.id == NO_TOKEN or math.isnan(token.logprob or 0):
        raise ArithmeticError("the logits are not finite, or every token is banned")
    return token


@contextmanager
def _failing_alone(output: Output) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.exception("Request %s failed", output.request_id)
        output.error = GenerationError(f"sampling failed for this request: {error}")

"""Launches a step on the leader, keeping one request's failure from the others.

The forward pass sees only token ids and positions, and takes any id. A request's settings reach
only the sampler, which runs on the leader alone, so a failure there leaves the ranks in step.
"""

import logging
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lockstep.engine.distributed.channel import Channel
from lockstep.engine.errors import GenerationError, RequestError
from lockstep.engine.request import Output, Token
from lockstep.engine.sampling.output import Ranking, SamplerOutput
from lockstep.engine.sampling.sampler import Masks, Sampler
from lockstep.engine.scheduling.step import BeamOutput, Chunk, Step
from lockstep.engine.worker.commands import ExecuteModel, send_command
from lockstep.engine.worker.drafting import run_draft_model
from lockstep.engine.worker.earlier_stages import EarlierStages
from lockstep.engine.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)


class _Pending(NamedTuple):
    output: Output
    result: SamplerOutput


class _Draw(NamedTuple):
    pending: _Pending
    row: int  # of its result
    drafted: int  # the draft tokens that it follows


@dataclass
class StepInFlight:
    """A step that has been launched. `finish` waits for the device, and reads its results."""

    outputs: list[Output]  # one for each chunk
    scores: list[_Pending] = field(default_factory=list)
    draws: list[_Draw] = field(default_factory=list)
    rankings: list[tuple[BeamOutput, Ranking]] = field(default_factory=list)
    claims: list[tuple[_Pending, list[int]]] = field(default_factory=list)
    drafts: dict[str, Tensor] = field(default_factory=dict)  # by request
    await_device: Callable[[], None] = lambda: None
    overhead_s: float = 0.0  # that its launch spent on filling slots and on waiting for masks

    def finish(self) -> list[Output]:
        self.await_device()
        for output, result in self.scores:
            with _isolated(output):
                output.prompt_tokens += map(result.token, range(len(result.wanted)))
        for (output, result), claimed in self.claims:
            with _isolated(output):
                _compare(result, claimed, output)
        for (output, result), row, drafted in self.draws:
            if self._is_accepted(output, drafted):
                with _void_on_failure() if drafted else _isolated(output):
                    output.tokens.append(result.token(row))
        for beam, ranking in self.rankings:
            with _isolated(beam):
                beam.continuations = ranking.continuations()
                beam.tokens.append(beam.continuations[0].token)
        return self.outputs

    def _is_accepted(self, output: Output, drafted: int) -> bool:
        """Whether the first `drafted` of its draft tokens have all been drawn."""
        if output.error or len(output.tokens) != drafted:
            return False
        return not drafted or output.tokens[-1].id == int(
            self.drafts[output.request_id][drafted - 1]
        )


class Executor:
    """Runs steps on the leader, and has the other ranks run them too."""

    def __init__(
        self,
        runner: ModelRunner,
        sampler: Sampler,
        channel: Channel,
        draft_runner: ModelRunner | None = None,
        isolates_failures: bool = True,
    ) -> None:
        """Warm-up does not isolate failures: it has no requests, so any failure is the engine's."""
        self.runner = runner
        self.sampler = sampler
        self._channel, self._earlier = channel, None
        if channel.size > (stage_size := runner.decoder.shard.size):
            self._channel = channel.with_ranks(range(stage_size))
            self._earlier = EarlierStages(channel, stage_size)
        self._draft_runner = draft_runner
        self._isolates_failures = isolates_failures
        self._isolated = _isolated if isolates_failures else nullcontext

    def send_ahead(self, step: Step) -> None:
        """Let earlier stages begin, unless a drafter has yet to find some of the tokens."""
        if self._earlier and not _has_drafter(step):
            drafts = {it.request.id: list(it.draft.tokens) for it in step if it.draft}
            self._earlier.send(step, drafts, _image_features(step))

    @torch.inference_mode()
    def launch(self, step: Step) -> StepInFlight:
        """Queue a step on the device. An exception means that the group itself is broken.

        It waits for a GPU only to learn the last token of a reply that a grammar or a ban reads,
        and then with this step's forward pass queued behind that token.
        """
        flight = StepInFlight([chunk.blank_output() for chunk in step])
        began = time.perf_counter()
        for chunk, output in zip(step, flight.outputs, strict=True):
            self._fill_slot(chunk, output)
        setup_s = time.perf_counter() - began
        flight.drafts = self._place_drafts(step)

        ends = accumulate(chunk.span.length for chunk in step)
        offsets = [end - chunk.span.stop for end, chunk in zip(ends, step, strict=True)]
        sampled = [(index, draw) for index, chunk in enumerate(step) for draw in chunk.draws()]
        sampled.sort(key=lambda pair: isinstance(flight.outputs[pair[0]], BeamOutput))
        scored = [
            (index, chunk.scored[offset : offset + self.runner.max_logit_rows])
            for index, chunk in enumerate(step)
            for offset in range(0, len(chunk.scored), self.runner.max_logit_rows)
        ]
        logit_rows = [
            [offsets[index] + position for position in positions] for index, positions in scored
        ]
        if sampled:
            logit_rows.append([offsets[index] + draw.span.stop - 1 for index, draw in sampled])

        draws = [draw for _, draw in sampled]
        masks = self.sampler.begin_masks(draws, flight.drafts)
        command = ExecuteModel([chunk.span for chunk in step], logit_rows, moves=step.moves)
        send_command(self._channel, command)

        groups = self.runner.run(command, self.sampler.table.history, _image_features(step))
        for number, logits in enumerate(groups):
            if number < len(scored):
                index, positions = scored[number]
                with self._isolated(output := flight.outputs[index]):
                    chunk = step.chunks[index]
                    pending = _Pending(output, self.sampler.score(logits, chunk, positions))
                    if claimed := chunk.request.claimed:
                        first = positions.start + 1 - len(chunk.request.prompt)
                        flight.claims.append((pending, claimed[first : first + len(positions)]))
                    else:
                        flight.scores.append(pending)
            else:
                outputs = [flight.outputs[index] for index, _ in sampled]
                self._choose(logits, draws, masks, outputs, flight)
        flight.await_device = self.runner.device.fence()
        flight.overhead_s = setup_s + masks.waited_s
        return flight

    def _fill_slot(self, chunk: Chunk, output: Output) -> None:
        if chunk.initial_tokens is None:
            return
        tokens = self._fill_history(chunk.span.slot, chunk.initial_tokens)
        with self._isolated(output):
            self.sampler.configure(chunk.span.slot, chunk.request, tokens)

    def _fill_history(self, slot: int, given: "array[int]") -> NDArray[np.int32]:
        """Other requests may share the blocks computed from these, even if this one fails."""
        tokens = np.frombuffer(given, np.int32)
        self.sampler.table.history[slot, : len(tokens)] = self.runner.device.upload(tokens)
        return tokens

    def _place_drafts(self, step: Step) -> dict[str, Tensor]:
        """Put the drafts into the history, and return copies: the draws will replace them."""
        if self._draft_runner:
            run_draft_model(self._draft_runner, self._channel, self.sampler, step)
        device, copies = self.runner.device, {}
        for chunk in step:
            if draft := chunk.draft:
                slot, stop = chunk.span.slot, chunk.span.stop
                place = self.sampler.table.history[slot, stop - draft.length : stop]
                if draft.tokens:
                    place.copy_(device.upload(draft.tokens))
                copies[chunk.request.id] = device.download(place.clone())
        if self._earlier and _has_drafter(step):
            device.fence()()
            drafts = {request_id: each.tolist() for request_id, each in copies.items()}
            self._earlier.send(step, drafts, _image_features(step))
        return copies

    def _choose(
        self,
        logits: Tensor,
        chunks: list[Chunk],
        masks: Masks,
        outputs: list[Output],
        flight: StepInFlight,
    ) -> None:
        """Sample each row, or rank it if it is a beam's. The rows of beams come last."""
        beams = [output for output in outputs if isinstance(output, BeamOutput)]
        if drawn := len(outputs) - len(beams):
            flight.draws = self._sample(logits[:drawn], chunks[:drawn], masks, outputs[:drawn])
        for row, beam in enumerate(beams, start=drawn):
            with self._isolated(beam):
                ranking = self.sampler.rank(logits[row, None], chunks[row], masks)
                flight.rankings.append((beam, ranking))

    def _sample(
        self, logits: Tensor, chunks: list[Chunk], masks: Masks, outputs: list[Output]
    ) -> list[_Draw]:
        """Sample together. If that fails, sample one by one, which draws the same tokens."""
        rows = list(enumerate(zip(chunks, outputs, strict=True)))
        try:
            result = self.sampler.sample(logits, chunks, masks)
            return [
                _Draw(_Pending(output, result), row, chunk.drafted)
                for row, (chunk, output) in rows
                if not masks.is_void(chunk)
            ]
        except Exception:
            if not self._isolates_failures:
                raise
            draws = []
            for row, (chunk, output) in rows:
                with _void_on_failure() if chunk.drafted else _isolated(output):
                    result = self.sampler.sample(logits[row, None], [chunk], masks)
                    if not masks.is_void(chunk):
                        draws.append(_Draw(_Pending(output, result), 0, chunk.drafted))
            return draws


def _compare(result: SamplerOutput, claimed: list[int], output: Output) -> None:
    """Passes on the drawn tokens, and ends the output with the first that is not as claimed."""
    for row, (drawn, token) in enumerate(zip(result.drawn, claimed, strict=True)):
        if output.finish_reason:
            return
        if not result.first_logits[row].isfinite():
            raise result.why_no_token(row)
        output.prompt_tokens.append(Token(drawn))
        output.finish_reason = None if drawn == token else "stop"


def _has_drafter(step: Step) -> bool:
    return any(chunk.draft and chunk.draft.unread for chunk in step)


def _image_features(step: Step) -> Tensor | None:
    """`[projectors, image rows, hidden_size]`, on the host."""
    pieces = [
        chunk.request.image_features[run.image][run.tile][
            :, max(0, chunk.span.start - run.start) : chunk.span.stop - run.start
        ]
        for chunk in step
        for run in chunk.span.tiles
    ]
    return torch.cat(pieces, dim=1) if pieces else None


def _void_on_failure() -> suppress:
    """For a draw after draft tokens, which a reply may never reach. If it does, it draws anew."""
    return suppress(Exception)


@contextmanager
def _isolated(output: Output) -> Iterator[None]:
    """Makes an exception the error of one request."""
    try:
        yield
    except RequestError as error:
        output.error = error
    except Exception as error:
        logger.exception("Request %s failed", output.request_id)
        output.error = GenerationError(f"sampling failed for this request: {error}")

"""Runs a draft model or head. Its cache has a twin of each block of the model's full pool."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from torch import Tensor

from lockstep.engine.distributed.channel import Channel
from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.scheduling.step import Span, Step
from lockstep.engine.worker.commands import ExecuteModel, send_command
from lockstep.engine.worker.model_runner import ModelRunner


def run_draft_model(runner: ModelRunner, channel: Channel, sampler: Sampler, step: Step) -> None:
    """Leave the draft tokens in their slots' history, where the model reads its tokens."""

    def run(spans: list[Span], logit_rows: list[list[int]]) -> Iterator[Tensor]:
        command = ExecuteModel(spans, logit_rows, is_draft=True)
        if runner.decoder.shard.size > 1:  # a draft model is whole, on the leader
            send_command(channel, command)
        return runner.run(command, sampler.table.history)

    def catch_up(unread: Span) -> Span:
        """Read all but as many last tokens as every sequence has room for, and return those."""
        while (backlog := unread.length - runner.max_rows // len(step)) > 0:
            stop = unread.start + min(backlog, runner.max_rows)
            list(run([unread._replace(stop=stop)], []))
            unread = Span(unread.slot, stop, unread.stop)
        return unread

    work = [
        (catch_up(chunk.draft.unread), chunk.draws()[:-1])
        for chunk in step
        if chunk.draft and chunk.draft.unread
    ]
    while work:
        spans = [span for span, _ in work]
        last_rows = [end - 1 for end in accumulate(span.length for span in spans)]
        for logits in run(spans, [last_rows]):
            with suppress(Exception):  # any token will do, and the real draw finds the culprit
                sampler.sample_draft(logits, [draws[0] for _, draws in work])
        work = [
            (Span(span.slot, span.stop, span.stop + 1), draws[1:])
            for span, draws in work
            if draws[1:]
        ]

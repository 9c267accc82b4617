"""Runs a draft model, whole, on the leader. Its cache has a twin of each of the model's blocks."""

from contextlib import suppress
from itertools import accumulate

from lockstep.engine.sampling.sampler import Sampler
from lockstep.engine.scheduling.step import Span, Step
from lockstep.engine.worker.commands import ExecuteModel
from lockstep.engine.worker.model_runner import ModelRunner

# After a draft that was accepted whole: its last token, and the token drawn after it.
_USUALLY_UNREAD = 2


def run_draft_model(runner: ModelRunner, sampler: Sampler, step: Step) -> None:
    """Leave the draft tokens in their slots' history, where the model reads its tokens."""
    work = [
        (_catch_up(runner, sampler, chunk.draft.unread), chunk.draws()[:-1])
        for chunk in step
        if chunk.draft and chunk.draft.unread
    ]
    while work:
        spans = [span for span, _ in work]
        last_rows = [end - 1 for end in accumulate(span.length for span in spans)]
        for logits in runner.run(ExecuteModel(spans, [last_rows]), sampler.table.history):
            with suppress(Exception):  # any token will do, and the real draw finds the culprit
                sampler.sample_draft(logits, [draws[0] for _, draws in work])
        work = [
            (Span(span.slot, span.stop, span.stop + 1, 0, []), draws[1:])
            for span, draws in work
            if draws[1:]
        ]


def _catch_up(runner: ModelRunner, sampler: Sampler, unread: Span) -> Span:
    """Read all but the last tokens, and return those."""
    while (backlog := unread.stop - unread.start - _USUALLY_UNREAD) > 0:
        stop = unread.start + min(backlog, runner.max_rows)
        list(runner.run(ExecuteModel([unread._replace(stop=stop)], []), sampler.table.history))
        unread = unread._replace(start=stop, new_blocks=[])
    return unread

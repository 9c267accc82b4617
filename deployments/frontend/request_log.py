"""Reports a call that has ended: as a log line, and as a trace. Neither has any of its text."""

import logging
import re
import time
from collections.abc import Sequence
from typing import Any

from lockstep.deployments.frontend.context import RequestContext
from lockstep.deployments.frontend.errors import Failure
from lockstep.deployments.routing.timeline import Timeline
from lockstep.engine.logs import log_event
from lockstep.engine.text.reply import Reply

logger = logging.getLogger(__name__)

MAX_TIMELINES = 16  # of a call's choices, the first so many are timed


def report_call(
    context: RequestContext,
    model: str,
    outcome: str,
    error: Exception | None,
    replies: Sequence[Reply],
    timelines: Sequence[Timeline],
) -> None:
    """Only an error's type is given, since its message might quote the call."""
    error_type = error and type(error).__name__
    prompt_tokens = sum(len(reply.request.prompt) for reply in replies)
    generated_tokens = sum(len(reply.generated) for reply in replies)
    phases = [phase for timeline in timelines for phase in timeline]
    queue_s = min((it.end - it.start for it in phases if it.name == "queue"), default=None)
    decoding = (it.start - context.began for it in phases if it.name == "decode")
    first_token_s, total_s = min(decoding, default=None), time.monotonic() - context.began

    attributes = {  # vLLM's names, where it has them
        "gen_ai.usage.prompt_tokens": prompt_tokens,
        "gen_ai.usage.completion_tokens": generated_tokens,
        "gen_ai.latency.time_in_queue": queue_s,
        "gen_ai.latency.time_to_first_token": first_token_s,
        "gen_ai.latency.e2e": total_s,
        "error.type": error_type,
    }
    fields = {
        "error": error_type,
        "prompt_tokens": prompt_tokens,
        "generated_tokens": generated_tokens,
        "queue_s": queue_s and round(queue_s, 3),
        "first_token_s": first_token_s and round(first_token_s, 3),
        "total_s": round(total_s, 3),
        "failovers": sum(it.name == "failover" for it in phases) or None,
    }
    _report(context, model, outcome, attributes, fields, timelines)


def report_refusal(context: RequestContext, model: str | None, failure: Failure) -> None:
    """Not its message, nor any key within its field, since either might quote the call."""
    attributes = {"http.response.status_code": failure.status, "error.type": str(failure.status)}
    field = failure.field and re.split(r"[.\[]", failure.field)[0][:64]
    _report(context, model, "refused", attributes, {"status": failure.status, "field": field})


def _report(
    context: RequestContext,
    model: str | None,
    outcome: str,
    attributes: dict[str, Any],
    fields: dict[str, Any],
    timelines: Sequence[Timeline] = (),
) -> None:
    """Adds whose call it was to the span's `attributes` and the log line's `fields`."""
    attributes = attributes | {
        "gen_ai.request.id": context.id,
        "gen_ai.response.model": model,
        "lockstep.key_name": context.rights.name,
        "lockstep.outcome": outcome,
    }
    log_event(
        logger,
        f"Request {outcome}",
        request_id=context.id,
        key_name=context.rights.name,
        model=model,
        **fields,
        trace_id=context.tracer.record(context.trace_headers, context.began, attributes, timelines),
    )

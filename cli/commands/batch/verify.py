"""Check that the replies in a batch's output are those that a model gives to its input."""

import argparse
import asyncio
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from lockstep.cli.client.endpoint import error_text
from lockstep.cli.client.targets import endpoint_for
from lockstep.cli.commands.batch.command import (
    add_sending_arguments,
    check_concurrency,
    progress_bar,
)
from lockstep.cli.commands.batch.input import Call, read_lines
from lockstep.cli.commands.batch.output import record_in
from lockstep.cli.commands.batch.sending import VERIFY_ROUTE, Send, for_each
from lockstep.engine.errors import LockstepError

Json = dict[str, Any]


class _Answered(NamedTuple):
    call: Call
    reply: Any


class _MismatchError(Exception):
    """Says how a reply differs, or why it could not be checked."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.jsonl", help="the batch's requests")
    parser.add_argument("output", type=Path, metavar="OUT.jsonl", help="the answers to check")
    add_sending_arguments(parser)


def run(options: argparse.Namespace) -> None:
    check_concurrency(options.concurrency)
    source, sink, counts = options.input.expanduser(), options.output.expanduser(), Counter[str]()

    async def check(answered: _Answered, send: Send) -> None:
        try:
            counts[await _check(*answered, endpoint.model, send)] += 1
        except _MismatchError as error:
            counts["wrong"] += 1
            bar.write(f"{error_text(answered.call.custom_id)}: {error}")
        bar.update()

    with sink.open("rb") as output:
        offsets = _offsets_of_answers(output, sink)
        asked = {line.call.custom_id for line in read_lines(source, None) if line.call}
        if strangers := offsets.keys() - asked:
            raise LockstepError(
                f"{sink} answers {min(strangers)[:200]!r}, which is not in {source}"
            )
        with (
            endpoint_for(options.target, options) as endpoint,
            progress_bar(0, len(offsets)) as bar,
        ):
            answers = _answers(source, options.model, output, offsets)
            asyncio.run(for_each(endpoint, answers, options.concurrency, check))
    if counts["wrong"]:
        raise LockstepError(f"{counts['wrong']:,} of {len(offsets):,} answers are not verified")
    slow = f"; {counts['repeated']:,} had to be asked again, for want of token ids or by their kind"
    unanswered = f"; {len(asked) - len(offsets):,} requests have no answer"
    notes = slow * bool(counts["repeated"]) + unanswered * (len(asked) > len(offsets))
    print(f"All {len(offsets):,} answers are verified{notes}", file=sys.stderr)


def _offsets_of_answers(output: IO[bytes], path: Path) -> dict[str, int]:
    offsets, start = dict[str, int](), 0
    for number, line in enumerate(output, 1):
        record = record_in(line, f"line {number} of {path}")
        name = record.custom_id if record and record.response and not record.error else None
        if name and offsets.setdefault(name, start) != start:
            raise LockstepError(f"line {number} of {path} answers {name[:200]!r} a second time")
        start += len(line)
    if not offsets:
        raise LockstepError(f"{path} holds no answer")
    return offsets


def _answers(
    source: Path, model: str | None, output: IO[bytes], offsets: dict[str, int]
) -> Iterator[_Answered]:
    for line in read_lines(source, model):
        if line.call and line.call.custom_id in offsets:
            output.seek(offsets[line.call.custom_id])
            record = record_in(output.readline(), "")
            assert record and record.response
            yield _Answered(line.call, record.response.body)


async def _check(call: Call, reply: Any, default_model: str, send: Send) -> str:
    """Returns how it was verified."""
    try:
        seed = (
            {"seed": reply["seed"]}
            if call.body.get("seed") in (None, -1) and "seed" in reply
            else {}
        )
        call = call.model_copy(update={"body": {"model": default_model} | call.body | seed})
        if not _can_be_prefilled(call.body, reply):
            again = await _ask(call, send)
            if (then := reply.get("weight_version")) not in (
                None,
                now := again.get("weight_version"),
            ):
                raise _MismatchError(f"it has the weights {error_text(then)}, and the server {now}")
            if _substance(again) != _substance(reply):
                raise _MismatchError("asked again, the model gives another answer")
            return "repeated"
        for index, choice in enumerate(reply["choices"]):
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            body = {
                "request": call.body,
                "token_ids": choice["token_ids"],
                "index": index,
                "text": text or "",
                "finish_reason": choice["finish_reason"],
                "choices": len(reply["choices"]),
                "weight_version": reply.get("weight_version"),
            }
            verdict = await _ask(call.model_copy(update={"url": VERIFY_ROUTE, "body": body}), send)
            if not verdict["verified"]:
                at = verdict["first_mismatch"]
                how = (
                    "has a text or a finish reason that its tokens do not give"
                    if at is None
                    else f"differs at token {at}"
                )
                raise _MismatchError(f"choice {index} {how}")
    except (LookupError, TypeError, AttributeError):
        raise _MismatchError("its answer is malformed") from None
    return "prefilled"


def _can_be_prefilled(body: Json, reply: Json) -> bool:
    """Whether it is plain text with token ids, and was not picked from among several."""
    choices = reply.get("choices")
    is_picked = any(map(body.get, ("echo", "best_of", "use_beam_search", "num_beams")))
    messages = [choice.get("message", {}) for choice in choices or ()]
    has_more = any(each.get("tool_calls") or each.get("reasoning") for each in messages)
    has_more |= any(choice.get("logprobs") for choice in choices or ())
    return bool(
        choices and all("token_ids" in it for it in choices) and not (is_picked or has_more)
    )


async def _ask(call: Call, send: Send) -> Any:
    if (response := await send(call)).status_code != 200:
        raise _MismatchError(
            f"the server answered {response.status_code}: {error_text(response.body)}"
        )
    return response.body


def _substance(reply: Json) -> Any:
    """What the model said, without ids, times and counts."""
    if "choices" not in reply:
        return reply.get("data") or reply["results"]
    said = []
    for choice in reply["choices"]:
        message = choice.get("message", {})
        calls = [call["function"] for call in message.get("tool_calls", ())]
        texts = choice.get("text"), message.get("content"), message.get("reasoning")
        said.append((texts, calls, *map(choice.get, ("token_ids", "finish_reason", "logprobs"))))
    return said

"""Answer a file of requests in OpenAI's batch format. Run it again to resume."""

import argparse
import asyncio
import sys
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from lockstep.cli.client.targets import (
    DEFAULT_URL,
    TARGET_HELP,
    add_target_flags,
    endpoint_for,
    is_url,
)
from lockstep.cli.commands.batch.failures import Failures
from lockstep.cli.commands.batch.input import read_lines
from lockstep.cli.commands.batch.output import Error, Record, opened
from lockstep.cli.commands.batch.sending import send_all
from lockstep.cli.commands.batch.target import Target, target_of
from lockstep.engine.errors import LockstepError

_MAX_CONCURRENCY = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN.jsonl", help="a request on each line")
    add("output", metavar="OUT.jsonl", help="gets a record for each line")
    add_sending_arguments(parser)


def add_sending_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    # With nargs="?", Python 3.11 would take a flag after OUT to mean that no target follows.
    add("target", default=DEFAULT_URL, metavar="[MODEL|URL]", help=TARGET_HELP).required = False
    add("--concurrency", type=int, default=64, metavar="N", help="requests at once (default: 64)")
    add_target_flags(parser)


def check_concurrency(concurrency: int) -> None:
    if not 1 <= concurrency <= _MAX_CONCURRENCY:
        raise LockstepError(f"--concurrency must be from 1 to {_MAX_CONCURRENCY}")


def run(options: argparse.Namespace) -> None:
    check_concurrency(options.concurrency)
    if is_url(options.output):
        raise LockstepError(f"name a file for the output, before {options.output}")
    target = target_of(options)
    source, sink = options.input.expanduser(), Path(options.output).expanduser()
    try:
        _check_paths(source, sink)
        _answer(source, sink, target, options)
    except OSError as error:
        raise LockstepError(f"{error.filename or sink}: {error.strerror}") from error
    except KeyboardInterrupt:
        print(f"Stopped. The same command resumes, and keeps what is in {sink}", file=sys.stderr)
        raise


def _check_paths(source: Path, sink: Path) -> None:
    source.stat()
    if sink.exists() and sink.samefile(source):
        raise LockstepError(f"{sink} is the input: name another file for the output")
    for path in (source, sink):
        if path.exists() and not path.is_file():
            raise LockstepError(f"{path} is not a regular file, which resuming needs")


def _answer(source: Path, sink: Path, target: Target, options: argparse.Namespace) -> None:
    models, total = _survey(source, options.model)
    failures = Failures(source, target.advice)

    def write(record: Record) -> None:
        if record.response:
            record.response.checkpoint = target.checkpoint
        output.append(record)
        failures.note(record)

    with opened(sink, models) as output:
        target.check(models, output.answered)
        output.keep_only_answers()
        if total > len(models):  # report these now, and not hours into the run
            for line in read_lines(source, options.model):
                if not line.call:
                    error = Error(code="invalid_line", message=line.problem, line=line.number)
                    write(Record(id=line.id, custom_id=line.custom_id, response=None, error=error))
        if len(output.answered) < len(models):
            lines = read_lines(source, options.model)
            unanswered = (line for line in lines if line.id not in output.answered)
            with (
                endpoint_for(options.target, options) as endpoint,
                progress_bar(len(output.answered) + failures.count, total) as bar,
            ):

                def advance(record: Record) -> None:
                    write(record)
                    bar.update()

                asyncio.run(send_all(endpoint, unanswered, options.concurrency, advance))
    failures.require_none(total)
    names = sorted({each.model for each in output.answered.values() if each.model})
    earlier = f"; {len(output.answered):,} were there, from {', '.join(names)}" if names else ""
    print(f"{sink} has the answers to all {total:,} requests{earlier}", file=sys.stderr)


def _survey(source: Path, model: str | None) -> tuple[dict[str, str | None], int]:
    """The model that each good line names, by the line's id, and the number of all lines."""
    models, total, first_fault = {}, 0, ""
    for line in read_lines(source, model):
        total += 1
        if line.call:
            models[line.id] = line.call.model and sys.intern(line.call.model)
        else:
            first_fault = first_fault or f"; line {line.number}: {line.problem}"
    if not models:
        raise LockstepError(f"{source} holds no request, as a JSON object on one line{first_fault}")
    return models, total


def progress_bar(done: int, total: int) -> "tqdm[NoReturn]":
    return tqdm(
        total=total, initial=done, unit="line", mininterval=0.1 if sys.stderr.isatty() else 10
    )

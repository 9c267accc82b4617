"""Parses the command line and runs a command. A user's mistake is one line, not a traceback."""

import argparse
import sys
from importlib.metadata import version
from typing import Any, NoReturn

from lockstep.cli import (
    bring_up,
    chat,
    doctor,
    examples,
    inspect,
    launch_config,
    serve,
    serve_config,
    status,
)
from lockstep.cli.batch import command as batch
from lockstep.cli.bench import command as bench
from lockstep.cli.bench import gpu_command as bench_gpu
from lockstep.cli.bench import perplexity
from lockstep.cli.spellings import with_hyphens
from lockstep.engine.errors import LockstepError
from lockstep.engine.logs import log_to_stderr


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("lockstep", version("lockstep-serve"))
        parser.exit()


def main(arguments: list[str] | None = None) -> None:
    parser = _Parser(prog="lockstep", description="Exact, tensor-parallel LLM serving on Ray.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {
        "serve": serve,
        "serve-config": serve_config,
        "launch-config": launch_config,
        "bring-up": bring_up,
        "examples": examples,
        "status": status,
        "chat": chat,
        "batch": batch,
        "doctor": doctor,
        "inspect": inspect,
        "bench": bench,
        "bench-gpu": bench_gpu,
        "perplexity": perplexity,
    }.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(
        list(map(with_hyphens, sys.argv[1:] if arguments is None else arguments))
    )

    log_to_stderr()
    try:
        options.run(options)
    except LockstepError as error:
        sys.exit(f"lockstep: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

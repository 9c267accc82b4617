"""Parses the command line and runs a command. A user's mistake is one line, not a traceback."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.metadata import version
from typing import Any, NoReturn

from lockstep.cli.bench import command as bench
from lockstep.cli.bench import embeddings as bench_embed
from lockstep.cli.bench import layouts as bench_layouts
from lockstep.cli.bench import perplexity
from lockstep.cli.bench import training as bench_train
from lockstep.cli.bench.gpu import command as bench_gpu
from lockstep.cli.commands import (
    bring_up,
    chat,
    examples,
    inspect,
    launch_config,
    serve,
    serve_config,
    status,
)
from lockstep.cli.commands.batch import command as batch
from lockstep.cli.commands.batch import verify
from lockstep.cli.doctor import command as doctor
from lockstep.cli.settings.spellings import with_hyphens
from lockstep.engine.errors import LockstepError
from lockstep.engine.logs import log_to_stderr

COMMANDS = {
    "serve": serve,
    "chat": chat,
    "batch": batch,
    "verify": verify,
    "status": status,
    "inspect": inspect,
    "doctor": doctor,
    "examples": examples,
    "serve-config": serve_config,
    "launch-config": launch_config,
    "bring-up": bring_up,
    "bench": bench,
    "bench-embed": bench_embed,
    "bench-train": bench_train,
    "bench-layouts": bench_layouts,
    "bench-gpu": bench_gpu,
    "perplexity": perplexity,
}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = command_line().parse_args(list(map(with_hyphens, arguments)) or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # replies and YAML, whatever the locale
    log_to_stderr()
    try:
        options.run(options)
        sys.stdout.flush()
    except LockstepError as error:
        sys.exit(f"lockstep: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(f"lockstep: {error.filename}: {error.strerror}")
    except RuntimeError as error:
        if "home directory" not in str(error):  # pathlib has no narrower error for `~typo/x`
            raise
        sys.exit("lockstep: a path starts with ~NAME, and there is no such user: try ~/NAME")


def command_line() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lockstep",
        description="Exact, tensor-parallel LLM serving on Ray.",
        epilog="`lockstep COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,
            formatter_class=_ShortUsage,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


class _Parser(argparse.ArgumentParser):
    """Makes one line of a mistake, and never repeats a word that may be an API key."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        flags = self._option_string_actions
        if self._subparsers and args and args[0].startswith("-") and args[0] not in flags:
            self.error("a COMMAND must come before its flags")
        options, extras = super().parse_known_args(args, namespace)
        if unknown := [word.partition("=")[0] for word in extras if word.startswith("--")]:
            nearest = get_close_matches(unknown[0], flags, n=1, cutoff=0.8)
            advice = f": did you mean {nearest[0]}?" if nearest else ""
            self.error(f"unrecognized arguments: {unknown[0]}{advice}")
        if extras:
            is_secret = any(word.startswith("--api-key") for word in args)
            shown = f"{len(extras)}, which may be keys" if is_secret else " ".join(extras)
            self.error(f"unrecognized arguments: {shown}")
        return options, []

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


class _ShortUsage(argparse.HelpFormatter):
    """Leaves the optional flags to the list below the usage line: `serve` has dozens."""

    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], *_: Any, **__: Any
    ) -> None:
        needed = [each for each in actions if each.required or not each.option_strings]
        options = argparse.Action([], "options", nargs="?", metavar="OPTIONS")
        super().add_usage(usage, [*needed, options], [])


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("lockstep", version("lockstep-serve"))
        parser.exit()

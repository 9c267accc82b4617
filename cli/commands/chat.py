"""Chat in the terminal. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit ends."""

import argparse
import asyncio
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from lockstep.cli.client.endpoint import Endpoint
from lockstep.cli.client.targets import DEFAULT_URL, TARGET_HELP, add_target_flags, endpoint_for
from lockstep.cli.settings.flags import flag_name
from lockstep.engine.errors import LockstepError, first_problem
from lockstep.engine.request import SamplingSettings

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not drive the terminal
_SETTINGS = ("temperature", "max_tokens", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", default=DEFAULT_URL, metavar="MODEL|URL", help=TARGET_HELP)
    add("--system", metavar="TEXT", help="a system message")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the server's)")
    add("--max-tokens", type=int, metavar="N", help="the longest reply (default: the server's)")
    add("--seed", type=int, metavar="N", help="makes the replies repeatable")
    add_target_flags(parser)


def run(options: argparse.Namespace) -> None:
    settings = {name: value for name in _SETTINGS if (value := getattr(options, name)) is not None}
    try:
        SamplingSettings(**settings)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise LockstepError(f"{flag_name(name)}: {problem}") from error
    opening = [{"role": "system", "content": options.system}] if options.system else []
    with endpoint_for(options.target, options) as endpoint:
        messages = opening
        for text in _typed_lines(endpoint.model) if sys.stdin.isatty() else _piped_lines():
            match text.strip().lower():
                case "":
                    pass
                case "/exit" | "/quit":
                    break
                case "/help":
                    print(__doc__)
                case "/clear":
                    messages = opening
                case _:
                    asked = [*messages, {"role": "user", "content": text}]
                    if reply := _reply(endpoint, {"messages": asked} | settings):
                        messages = [*asked, {"role": "assistant", "content": reply}]


def _typed_lines(model: str) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # gives `input` editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    print(f"Chatting with {_CONTROLS.sub('', model)}. Ctrl-C stops a reply, and Ctrl-D ends.")
    while True:
        try:
            yield input("\n> ")
        except KeyboardInterrupt:
            continue
        except EOFError:
            print()
            return


def _piped_lines() -> Iterator[str]:
    for line in io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "replace"):
        yield line.removesuffix("\n")


def _reply(endpoint: Endpoint, body: dict[str, Any]) -> str:
    """Print and return a reply. In a terminal, neither Ctrl-C nor an error ends the chat."""
    pieces: list[str] = []

    async def stream() -> None:
        async with endpoint.session() as session:
            async for chunk in endpoint.stream(session, "/v1/chat/completions", body):
                for choice in chunk["choices"]:
                    if thought := choice["delta"].get("reasoning"):
                        print(_CONTROLS.sub("", thought), end="", file=sys.stderr, flush=True)
                    pieces.append(choice["delta"].get("content") or "")
                    print(_CONTROLS.sub("", pieces[-1]), end="", flush=True)
                    if choice.get("finish_reason") == "length":
                        print(" [length limit]", end="", file=sys.stderr, flush=True)

    try:
        asyncio.run(stream())  # Ctrl-C closes the connection, which cancels the request
        print(flush=True)
    except (KeyboardInterrupt, LockstepError) as error:
        if not sys.stdin.isatty():
            raise
        print(f"\n[{str(error) or 'stopped'}]", file=sys.stderr)
    return "".join(pieces)

"""List the example configs, or print one."""

import argparse
import json
from importlib.resources import files
from pathlib import Path

from lockstep.engine.errors import LockstepError

_SUFFIXES = (".yaml", ".yml", ".cfg", ".conf", ".json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="such as ray/aws.yaml")


def run(options: argparse.Namespace) -> None:
    examples = _examples()
    if options.name is None:
        width = max(map(len, examples))
        for name, text in examples.items():
            print(f"{name:{width}}  {_summary(name, text)}")
    elif options.name in examples:
        print(examples[options.name], end="")
    else:
        raise LockstepError(f"there is no example {options.name!r}: try {', '.join(examples)}")


def _summary(name: str, text: str) -> str:
    """The first sentence of its opening comment, or of its description: JSON has no comments."""
    opening: str = json.loads(text)["description"] if name.endswith(".json") else text
    return opening.partition("\n")[0].lstrip("# ").partition(". ")[0].rstrip(".")


def _examples() -> dict[str, str]:
    folder = Path(str(files("lockstep.examples")))
    paths = (path for path in folder.rglob("*") if path.suffix in _SUFFIXES)
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in sorted(paths)}

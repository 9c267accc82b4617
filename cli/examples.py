"""List the example configs, or print one."""

import argparse
from importlib.resources import files
from pathlib import Path

from lockstep.engine.errors import LockstepError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="such as ray/aws.yaml")


def run(options: argparse.Namespace) -> None:
    examples = _examples()
    if options.name is None:
        width = max(map(len, examples))
        for name, text in examples.items():
            summary = text.partition("\n")[0].lstrip("# ").partition(". ")[0].rstrip(".")
            print(f"{name:{width}}  {summary}")
    elif options.name in examples:
        print(examples[options.name], end="")
    else:
        raise LockstepError(f"there is no example {options.name!r}: try {', '.join(examples)}")


def _examples() -> dict[str, str]:
    folder = Path(str(files("lockstep.examples")))
    paths = (path for path in folder.rglob("*") if path.suffix in (".yaml", ".cfg", ".conf"))
    return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in sorted(paths)}

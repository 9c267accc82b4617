"""Flags that the benchmarks share."""

import argparse

ROUNDS = 3


def add_rounds(parser: argparse.ArgumentParser, default: int | None = ROUNDS) -> None:
    meaning = f"each figure is the median of this many (default: {ROUNDS})"
    parser.add_argument("--rounds", type=_count, default=default, metavar="N", help=meaning)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)

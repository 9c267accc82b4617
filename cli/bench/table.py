"""Prints a benchmark's results."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lockstep.cli.bench.workloads import Measurement


def print_table(results: dict[str, dict[str, Measurement]]) -> None:
    """`results` are by workload, then by contender."""
    figures = ("first token, ms", "next token, ms", "tokens/s", "first is")
    columns = (Column(heading, justify="right") for heading in figures)
    table = Table("workload", Column("server", no_wrap=True), *columns, box=None)
    for workload, by_contender in results.items():
        first = next(iter(by_contender.values()))
        for name, result in by_contender.items():
            table.add_row(
                workload,
                Text(name),
                f"{result.first_token_ms:.0f}",
                "" if result.inter_token_ms is None else f"{result.inter_token_ms:.1f}",
                f"{result.tokens_per_s:.1f}",
                "" if result is first else f"{first.tokens_per_s / result.tokens_per_s:.2f}x",
            )
    Console().print(table)

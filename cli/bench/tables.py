"""Turns a table of figures into text."""

from rich.console import Console
from rich.table import Table


def rendered(table: Table) -> str:
    console = Console(markup=False, emoji=False, width=200)  # never cut a figure short
    with console.capture() as capture:
        console.print(table)
    return capture.get().rstrip()

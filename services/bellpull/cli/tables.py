"""Tables for the terminal."""

from collections.abc import Container

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Rich cuts cells to fit the terminal, and a trace id or a figure that is cut is a wrong one.
_ANY_WIDTH = 10_000


def print_table(rows: list[dict[str, str]], left: Container[str] = ()) -> None:
    """The keys are the headings. Columns are right-aligned, but for those named in `left`."""
    table = Table(box=None, pad_edge=False)
    for heading in rows[0]:
        table.add_column(heading, justify="left" if heading in left else "right")
    for row in rows:
        table.add_row(*map(Text, row.values()))
    Console(width=_ANY_WIDTH).print(table)

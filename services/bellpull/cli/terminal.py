"""Prints a server's text and tables safely."""

import re
from collections.abc import Container

from rich.console import Console
from rich.table import Table
from rich.text import Text

# Rich cuts cells to fit the terminal, and a trace id or a figure that is cut is a wrong one.
_ANY_WIDTH = 10_000
# All controls but tab and line feed, half a surrogate pair, and the overrides of text direction.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202d\u202e]")


def harmless(text: str) -> str:
    """Escapes the control characters in a server's text, which a terminal would obey."""
    return _UNSAFE.sub(lambda match: "" if match[0] == "\r" else ascii(match[0])[1:-1], text)


def print_table(rows: list[dict[str, str]], left: Container[str] = ()) -> None:
    """The keys are the headings. Columns are right-aligned, except those named in `left`."""
    table = Table(box=None, pad_edge=False)
    for heading in rows[0]:
        table.add_column(heading, justify="left" if heading in left else "right")
    for row in rows:
        table.add_row(*(Text(harmless(cell)) for cell in row.values()))
    Console(width=_ANY_WIDTH).print(table)


def size_text(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:,.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"

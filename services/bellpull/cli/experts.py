"""`bellpull experts`: each engine's expert cache, and what other sizes would give."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_experts(engines: list[dict[str, Any]]) -> None:
    console = Console()
    if not engines:
        console.print("No engine serves a mixture-of-experts model.")
    for engine in engines:
        held = f"holds {engine['held']} of {engine['experts']} experts"
        line = f"{engine['engine']} ({engine['model']}) {held}"
        if lookups := engine["hits"] + engine["misses"]:
            line += f"; hit rate so far {engine['hits'] / lookups:.1%}, prompts included"
        console.print(Text(line))
        if not engine["sizes"]:
            console.print("Generate some text, and other sizes can be tried on its routing.")
            continue
        table = Table(box=None, pad_edge=False)
        for heading in ("--moe-cache-mib", "Experts", "Decode hit rate", ""):
            table.add_column(heading, justify="right")
        for size in engine["sizes"]:
            mark = "now" if size["experts"] == engine["held"] else ""
            table.add_row(str(size["mib"]), str(size["experts"]), f"{size['hit_rate']:.0%}", mark)
        console.print(table)

"""`bellpull experts`: each engine's expert cache, and what other sizes would give."""

from typing import Any

from rich.console import Console
from rich.text import Text

from bellpull.cli.tables import print_table


def _row(size: dict[str, Any], held: int) -> dict[str, str]:
    return {
        "--moe-cache-mib": str(size["mib"]),
        "Experts": str(size["experts"]),
        "Decode hit rate": f"{size['hit_rate']:.0%}",
        "": "now" if size["experts"] == held else "",
    }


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
        print_table([_row(size, engine["held"]) for size in engine["sizes"]])

"""`bellpull stalls`: a running server's recent slow spells."""

from datetime import datetime
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def _causes(stall: dict[str, Any]) -> str:
    """Those with at least a tenth of the loss."""
    return "\n".join(
        f"{loss['cause']}{'' if loss['stage'] is None else ', stage ' + str(loss['stage'])}"
        f" ({loss['lost_ms'] / stall['lost_ms']:.0%})"
        for loss in stall["losses"]
        if loss["lost_ms"] >= stall["lost_ms"] / 10
    )


def print_stalls(stalls: list[dict[str, Any]]) -> None:
    console = Console()
    if not stalls:
        console.print("No stalls since this gateway started.")
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("Began", "Lost", "Cause"):
        table.add_column(heading, justify="right" if heading == "Lost" else "left")
    table.add_column("Trace", min_width=32)
    for stall in stalls:
        began = datetime.fromisoformat(stall["started"]).astimezone()
        cells = (
            f"{began:%H:%M:%S}",
            f"{stall['lost_ms']:.0f} ms",
            _causes(stall),
            stall["trace_id"],
        )
        table.add_row(*map(Text, cells))
    console.print(table)

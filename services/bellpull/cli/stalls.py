"""`bellpull stalls`: a running server's recent stalls."""

from datetime import datetime
from typing import Any

from bellpull.cli.tables import print_table


def _causes(stall: dict[str, Any]) -> str:
    """The causes of at least a tenth of the loss."""
    return "\n".join(
        f"{loss['cause']}{'' if loss['stage'] is None else ', stage ' + str(loss['stage'])}"
        f" ({loss['lost_ms'] / stall['lost_ms']:.0%})"
        for loss in stall["losses"]
        if loss["lost_ms"] >= stall["lost_ms"] / 10
    )


def _row(stall: dict[str, Any]) -> dict[str, str]:
    return {
        "Began": f"{datetime.fromisoformat(stall['started']).astimezone():%H:%M:%S}",
        "Lost": f"{stall['lost_ms']:.0f} ms",
        "Cause": _causes(stall),
        "Trace": stall["trace_id"],
    }


def print_stalls(stalls: list[dict[str, Any]]) -> None:
    if stalls:
        print_table([_row(stall) for stall in stalls], left=("Began", "Cause", "Trace"))
    else:
        print("No stalls since this gateway started.")

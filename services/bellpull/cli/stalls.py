"""`bellpull stalls`: a running server's recent slow spells."""

import json
from datetime import datetime
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bellpull.errors import SetupError


def fetch_stalls(url: str, key: str | None) -> list[dict[str, Any]]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with urlopen(Request(f"{base}/stalls", headers=headers), timeout=10) as response:
            stalls: list[dict[str, Any]] = json.load(response)["stalls"]
    except HTTPError as error:
        advice = "give --api-key" if error.code == 401 else "is it a Bellpull gateway?"
        raise SetupError(f"{base} answered {error.code} {error.reason}; {advice}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"cannot read {base}/stalls: {error}; give a gateway's URL") from None
    return stalls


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

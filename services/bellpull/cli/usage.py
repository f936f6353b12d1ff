"""`bellpull usage`: what each key has used."""

from typing import Any

from bellpull.cli.client import harmless
from bellpull.cli.tables import print_table

_HEADINGS = {
    "requests": "Requests",
    "failed": "Failed",
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Cached",
    "generated_tokens": "Generated",
}


def print_usage(usage: list[dict[str, Any]]) -> None:
    rows = [
        {"Key": harmless(used["key"]) or "(no key)"}
        | {heading: f"{used[count]:,}" for count, heading in _HEADINGS.items()}
        for used in usage
    ]
    if rows:
        print_table(rows, left=("Key",))
    else:
        print("No requests since this gateway started.")

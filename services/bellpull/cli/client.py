"""Asks a running gateway, for the commands that show its state."""

import json
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from bellpull.errors import SetupError


def fetch(url: str, key: str | None, name: str) -> list[dict[str, Any]]:
    """The list that GET /name has under `name`."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with urlopen(Request(f"{base}/{name}", headers=headers), timeout=30) as response:
            found: list[dict[str, Any]] = json.load(response)[name]
    except HTTPError as error:
        advice = "give --api-key" if error.code == 401 else "is it a Bellpull gateway?"
        raise SetupError(f"{base} answered {error.code} {error.reason}; {advice}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"cannot read {base}/{name}: {error}; give a gateway's URL") from None
    return found

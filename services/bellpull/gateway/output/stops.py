"""Finds stop strings in a text that is still arriving."""

from collections.abc import Sequence


class StopFinder:
    """Holds back whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.found = ""
        self._stops = stops
        self._held = ""

    def add(self, new: str, is_last: bool = False) -> str:
        """Returns the text that is now known to come before any stop."""
        if not self._stops:
            return new
        if self.found:
            return ""
        text = self._held + new
        # The stop that is complete first wins, however the text was cut into tokens.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.found = text[start:end]
            return text[:start]
        safe = (
            len(text) if is_last else min(partial_match_start(text, stop) for stop in self._stops)
        )
        self._held = text[safe:]
        return text[:safe]


def partial_match_start(text: str, stop: str, start: int = 0) -> int:
    """The first place from `start` at which the rest of `text` is a beginning of `stop`."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)

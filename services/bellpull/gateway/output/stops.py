"""Finds stop strings in a text that is still arriving."""

from collections.abc import Sequence


class StopFinder:
    """Holds back whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.found = ""
        self.is_armed = True  # until it is, text passes whatever it holds
        self._stops = stops
        self._held = ""
        self._skipped = 0  # characters at the start of what is held

    def skip(self, blanks: str) -> None:
        """White space before the text. A stop may begin in it, but not lie wholly within it."""
        self._held, self._skipped = blanks, len(blanks)

    def add(self, new: str, is_last: bool = False) -> str:
        """Returns the text that is now known to come before any stop."""
        if not self._stops or not self.is_armed:
            return new
        if self.found:
            return ""
        text, skipped = self._held + new, self._skipped
        starts = [(stop, 0 if not skipped or stop.strip() else skipped) for stop in self._stops]
        # The stop that is complete first wins, however the text was cut into tokens.
        found = [(at + len(s), at) for s, start in starts if (at := text.find(s, start)) >= 0]
        if found:
            end, start = min(found)
            self.found = text[start:end]
            return text[skipped:start]
        safe = len(text) if is_last else min(partial_match_start(text, *pair) for pair in starts)
        self._held, self._skipped = text[safe:], max(0, skipped - safe)
        return text[skipped:safe]


def partial_match_start(text: str, stop: str, start: int = 0) -> int:
    """The first place from `start` at which the rest of `text` is a beginning of `stop`."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


class IndentFinder:
    """Finds the first line, after the text's first, that is indented less than `least`."""

    def __init__(self, least: int) -> None:
        self.is_found = False
        self._least = least
        self._blanks: int | None = None  # with which the last line begins, until it has more

    def add(self, new: str) -> str:
        """Returns the text before that line's first character that is not a blank."""
        for at, character in enumerate("" if self.is_found else new):
            if self._blanks is not None and character in " \t":
                self._blanks += 1
            elif self._blanks is not None and self._blanks < self._least:
                self.is_found = True
                return new[:at]
            else:
                self._blanks = 0 if character == "\n" else None
        return "" if self.is_found else new

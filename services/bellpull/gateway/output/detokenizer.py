"""From tokens' bytes to text that is safe to send."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back half a character, and whatever may yet turn out to be a stop string."""

    def __init__(self, stops: Sequence[str] = (), strip_first_space: bool = False) -> None:
        self.stopped = ""  # by this stop string
        self.length = 0  # characters decoded so far, the held ones included
        self._stops = stops
        self._strip = strip_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def add(self, data: bytes, is_last: bool = False) -> str:
        if self.stopped:
            return ""
        new = self._decoder.decode(data, is_last)
        if self._strip and new:
            new, self._strip = new.removeprefix(" "), False
        self.length += len(new)
        if not self._stops:
            return new
        text = self._held + new
        # The stop that is complete first wins, however the text was cut into tokens.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped = text[start:end]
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

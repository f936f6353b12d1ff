"""From tokens' bytes to text."""

import codecs


class Detokenizer:
    """Holds back half a character."""

    def __init__(self, strip_first_space: bool = False) -> None:
        self.length = 0  # characters decoded so far
        self._strip = strip_first_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, data: bytes, is_last: bool = False) -> str:
        new = self._decoder.decode(data, is_last)
        if self._strip and new:
            new, self._strip = new.removeprefix(" "), False
        self.length += len(new)
        return new

"""Prompt lookup: guesses that a text goes on as it did the last time that it ended like this."""

MATCHES = (8, 4, 3, 2)  # the lengths that are searched for
# How often the next token is right, by the length of the match, until the text shows otherwise.
FIRST_CHANCES = (0.0, 0.0, 0.2, 0.35, 0.5, 0.55, 0.6, 0.7, 0.85)
LEARNING_RATE = 0.1
MOST_REPLAYED = 64  # new tokens that are checked one by one; more are only appended


class PromptLookup:
    """It checks its guess at every token, drafted or not, so learning costs no rows."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, because strings are searched quickly
        self._source = 0  # where the guess is copied from; 0 if there is none
        self._matched = 0  # how many tokens before the source are the same as the last ones
        self._chances = list(FIRST_CHANCES)

    def follow(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        if not self._text or len(new) > MOST_REPLAYED:
            self._text += "".join(map(chr, new))
            self._search()
            return
        for character in map(chr, new):
            is_right = bool(self._source) and self._text[self._source] == character
            if self._source:
                level = min(self._matched, MATCHES[0])
                self._chances[level] += LEARNING_RATE * (is_right - self._chances[level])
            self._text += character
            if is_right:
                self._source += 1
                self._matched += 1
            else:
                self._search()

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        self._source = 0
        for length in reversed(MATCHES):
            found = text.rfind(text[-length:], 0, end)
            if found < 0:
                return
            self._source, self._matched, end = found + length, length, found + length

    def guess(self, most: int, least_chance: float) -> tuple[int, ...]:
        """As many tokens as are all right with at least that chance."""
        count, chance = 0, 1.0
        while self._source and count < most:
            chance *= self._chances[min(self._matched + count, MATCHES[0])]
            if chance < least_chance:
                break
            count += 1
        period = len(self._text) - self._source  # a short loop runs into its own copy
        return tuple(ord(self._text[self._source + n % period]) for n in range(count))

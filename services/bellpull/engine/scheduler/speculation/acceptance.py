"""How often one sequence's drafts are right."""

from dataclasses import dataclass

FIRST_CHANCE = 0.75  # until a sequence shows otherwise
FIRST_WEIGHT = 5  # as if so many drafts had shown that
LEARNING_RATE = 0.1
# How fast a low chance returns to the first one, per window, because a text may become easier.
FORGETTING_RATE = 0.002


@dataclass(slots=True)
class Acceptance:
    chance: float = FIRST_CHANCE
    checked: int = 0

    def learn(self, drafts: list[int], came: list[int]) -> int:
        """Call it once for each window. Returns how many of the drafts were right."""
        right = 0
        for drafted, token in zip(drafts, came, strict=False):
            self.checked += 1
            rate = max(LEARNING_RATE, 1 / (FIRST_WEIGHT + self.checked))
            self.chance += rate * ((drafted == token) - self.chance)
            if drafted != token:
                break
            right += 1
        self.chance += FORGETTING_RATE * max(0.0, FIRST_CHANCE - self.chance)
        return right

"""Decides whether a sequence with a grammar may start a row before that row's mask exists.

Usually it may: the mask is made while the window runs. If it comes late, the whole window has
waited for it in vain, so for a while that sequence's rows start only once their masks are there.
"""

from dataclasses import dataclass

from bellpull.engine.sequence import Sequence

# So many rows wait for their masks after a late one. It doubles each time.
CAUTIOUS_ROWS = 8


@dataclass(slots=True)
class _Wait:
    cautious_until: int  # a position
    mask_at: int = -1  # the latest position whose mask has come
    late_masks: int = 0


class MaskWaits:
    def __init__(self) -> None:
        self._waits: dict[Sequence, _Wait] = {}

    def __len__(self) -> int:
        return len(self._waits)

    def add(self, sequence: Sequence) -> None:
        if sequence.submit.sampling.grammar:
            # The first mask includes compiling the grammar, which may take long.
            self._waits[sequence] = _Wait(len(sequence.tokens) + 1)

    def remove(self, sequence: Sequence) -> None:
        self._waits.pop(sequence, None)

    def is_cautious(self, sequence: Sequence) -> bool:
        """Whether its next row may start only once that row's mask is there."""
        wait = self._waits.get(sequence)
        return wait is not None and len(sequence.tokens) < wait.cautious_until

    def is_waiting(self, sequence: Sequence) -> bool:
        return self.is_cautious(sequence) and self._waits[sequence].mask_at < len(sequence.tokens)

    def arrived(self, sequence: Sequence, position: int) -> None:
        self._waits[sequence].mask_at = position

    def came_late(self, sequence: Sequence, position: int) -> None:
        wait = self._waits[sequence]
        wait.cautious_until = position + (CAUTIOUS_ROWS << wait.late_masks)
        wait.late_masks += 1

    def restart(self, sequence: Sequence) -> None:
        """Its grammar has to be compiled again. A row in flight may still give one more token."""
        wait = self._waits[sequence]
        wait.mask_at = -1
        wait.cautious_until = max(wait.cautious_until, len(sequence.tokens) + 2)

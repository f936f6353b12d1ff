"""Measures how many bytes a second the links between an engine's stages carry."""

import math
from itertools import pairwise
from statistics import median

# The larger size is tried only if the smaller one was quick, so that no heartbeat is held up.
PROBE_BYTES = (32 << 10, 512 << 10)
QUICK_S = 0.1
PROBES = 4
# Hand-offs share their link with heartbeats, so those in flight may fill it for this long at most.
BACKLOG_S = 0.5
MOST_MESSAGE_BYTES = 24 << 20  # for rows or pages; the bus allows 64 MiB in all


class LinkProbe:
    """Probes that leave together come back spaced by what one takes on the slowest link."""

    def __init__(self) -> None:
        self.bytes_per_s = math.inf
        self._sizes = list(PROBE_BYTES)
        self._size = 0
        self._sent = 0.0
        self._returns: list[float] = []

    def next_round(self, now: float) -> list[bytes]:
        """The paddings to send now. There are none once the measurement is complete."""
        if not self._sizes or (self._size and now - self._sent > QUICK_S):
            return []
        self._size, self._sent, self._returns = self._sizes.pop(0), now, []
        return [bytes(self._size)] * PROBES

    def returned(self, now: float) -> bool:
        """Returns whether that was the last one of its round."""
        self._returns.append(now)
        if len(self._returns) < PROBES:
            return False
        gap_s = median(later - earlier for earlier, later in pairwise(self._returns))
        self.bytes_per_s = self._size / gap_s if gap_s > 0 else math.inf
        return True


def message_bytes(bytes_per_s: float, messages_in_flight: int) -> int:
    """How large each may be."""
    return int(min(MOST_MESSAGE_BYTES, bytes_per_s * BACKLOG_S / messages_in_flight))

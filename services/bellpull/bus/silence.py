"""The one way in which a service notices that somebody has stopped speaking."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Peer = TypeVar("Peer", bound=Hashable)


class Silence(Generic[Peer]):
    """Counts the ticks since each peer was last heard.

    They are the listener's own ticks, not seconds, so that a service which was itself frozen
    declares nobody dead.
    """

    def __init__(self, limit_ticks: float) -> None:
        self._limit_ticks = limit_ticks
        self._now = 0
        self._expires: dict[Peer, float] = {}  # the last tick at which each counts as alive

    def heard(self, peer: Peer, extra_ticks: int = 0) -> None:
        """Starts its count again. `extra_ticks` moves the limit for this one wait."""
        self._expires[peer] = self._now + self._limit_ticks + extra_ticks

    def forget(self, peer: Peer) -> None:
        self._expires.pop(peer, None)

    def tick(self, extra_ticks: int = 0) -> list[Peer]:
        """Forgets and returns those that are now silent for over `extra_ticks` past the limit."""
        self._now += 1
        silent = [peer for peer, last in self._expires.items() if last + extra_ticks < self._now]
        for peer in silent:
            del self._expires[peer]
        return silent

    def __contains__(self, peer: Peer) -> bool:
        return peer in self._expires

    def __iter__(self) -> Iterator[Peer]:
        return iter(self._expires)

"""The one way in which a service notices that somebody has stopped speaking."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

Peer = TypeVar("Peer", bound=Hashable)


class Silence(Generic[Peer]):
    """Counts the ticks since each peer was last heard.

    They are the listener's own ticks, not seconds, so that a service which was itself frozen
    declares nobody dead.
    """

    def __init__(self, limit_ticks: int) -> None:
        self._limit_ticks = limit_ticks
        self._now = 0
        self._expires: dict[Peer, int] = {}  # the last tick at which each still counts as alive

    def heard(self, peer: Peer, extra_ticks: int = 0) -> None:
        """Starts its count again. `extra_ticks` moves the limit for this one wait."""
        self._expires[peer] = self._now + self._limit_ticks + extra_ticks

    def forget(self, peer: Peer) -> None:
        self._expires.pop(peer, None)

    def tick(self) -> list[Peer]:
        """Forgets and returns those that have now been silent for longer than the limit."""
        self._now += 1
        silent = [peer for peer, expires in self._expires.items() if expires < self._now]
        for peer in silent:
            del self._expires[peer]
        return silent

    def __contains__(self, peer: Peer) -> bool:
        return peer in self._expires

    def __iter__(self) -> Iterator[Peer]:
        return iter(self._expires)

"""Meters each owner's submissions onto the bus, which carries everybody's tokens too."""

from collections.abc import Callable

from bellpull.gateway.fleet.job import Job, Track

BYTES_PER_TICK = 1 << 20


class Pacer:
    def __init__(
        self, send: Callable[[Job, list[Track]], int], is_held: Callable[[str], bool]
    ) -> None:
        """`send` returns the bytes that it took. Nothing is sent for an owner that `is_held`."""
        self._send = send
        self._is_held = is_held
        self._unsent: dict[str, dict[Job, list[Track]]] = {}  # by owner
        self._spent: dict[str, int] = {}  # bytes, by owner

    def add(self, job: Job, tracks: list[Track]) -> None:
        self._unsent.setdefault(job.submit.owner, {}).setdefault(job, []).extend(tracks)
        self._flush(job.submit.owner)

    def remove(self, job: Job) -> None:
        self._unsent.get(job.submit.owner, {}).pop(job, None)

    def _flush(self, owner: str) -> None:
        jobs = self._unsent[owner]
        while jobs and self._spent.get(owner, 0) < BYTES_PER_TICK and not self._is_held(owner):
            job = next(iter(jobs))
            self._spent[owner] = self._spent.get(owner, 0) + self._send(job, jobs.pop(job))
        if not jobs:
            del self._unsent[owner]

    def tick(self) -> None:
        spent = self._spent.items()
        self._spent = {owner: n - BYTES_PER_TICK for owner, n in spent if n > BYTES_PER_TICK}
        for owner in list(self._unsent):
            self._flush(owner)

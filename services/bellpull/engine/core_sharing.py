"""Divides a machine's cores among those of its engines that have work.

Engines that each ran a thread on every core would spend their time waiting for threads that the
system has put aside. Each one hears the others' claims and makes the same division.
"""

from msgspec.structs import replace

from bellpull.bus.base import Bus, Headers
from bellpull.bus.silence import Silence
from bellpull.engine.loading import machine
from bellpull.engine.loading.loaded_model import Threads
from bellpull_schemas import subjects
from bellpull_schemas.messages import CoreClaim, Message

SILENCE_TICKS = 4


def divide(claims: list[CoreClaim]) -> dict[str, int]:
    """Cores by engine. A fixed claim is met first, and the others take turns."""
    dealt = {claim.engine: 0 for claim in claims}
    takers: dict[int, list[CoreClaim]] = {}
    for claim in claims:
        for core in claim.cores:
            takers.setdefault(core, []).append(claim)
    # A core that few engines may use is dealt first, so that the other cores can even things out.
    for core in sorted(takers, key=lambda core: (len(takers[core]), core)):
        if wanting := [claim for claim in takers[core] if dealt[claim.engine] < claim.threads]:
            taker = min(wanting, key=lambda c: (not c.is_fixed, dealt[c.engine], c.engine))
            dealt[taker.engine] += 1
    return dealt


class CoreSharing:
    def __init__(self, bus: Bus, engine: str) -> None:
        self._bus = bus
        self._subject = subjects.machine(machine.boot_id())
        self._threads: Threads | None = None
        self._own = CoreClaim(engine, [], 0)
        self._others: dict[str, CoreClaim] = {}
        self._silence = Silence[str](SILENCE_TICKS)
        bus.subscribe(self._subject, self._receive)

    def start(self, threads: Threads) -> None:
        self._threads = threads
        self._own = replace(self._own, cores=threads.cores, is_fixed=threads.is_fixed)

    def close(self) -> None:
        self.set_busy(False)
        self._bus.unsubscribe(self._subject, self._receive)

    def set_busy(self, is_busy: bool) -> None:
        if self._threads and is_busy != bool(self._own.threads):
            self._own = replace(self._own, threads=self._threads.most if is_busy else 0)
            self._bus.publish(self._subject, self._own)
            self._divide()

    def tick(self) -> None:
        if self._own.threads:
            self._bus.publish(self._subject, self._own)
        for engine in self._silence.tick():
            del self._others[engine]
            self._divide()

    def _receive(self, claim: Message, headers: Headers) -> None:
        if self._threads and isinstance(claim, CoreClaim) and claim.engine != self._own.engine:
            self._silence.heard(claim.engine)
            if self._others.get(claim.engine) != claim:
                self._others[claim.engine] = claim
                self._divide()

    def _divide(self) -> None:
        own = self._own
        if self._threads and own.threads and not own.is_fixed:
            dealt = divide([own, *self._others.values()])[own.engine]
            self._threads.use_share(max(1, dealt) / own.threads)

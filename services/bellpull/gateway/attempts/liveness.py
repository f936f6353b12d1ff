"""Finds the attempts that have been lost.

An engine names each of its attempts every tick. An allocator reports only changes to its queue, in
numbered messages, so a queue is watched as a whole and waiting attempts cost nothing here.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from bellpull.bus.silence import Silence
from bellpull.gateway.attempts.state import TrackedSequence
from bellpull_schemas.messages import QueueNews

SILENCE_TICKS = 5
MAX_DELAY_TICKS = 20
REMEMBERED_ATTEMPTS = 256


@dataclass
class _AllocatorQueue:
    serial: int
    sequences: dict[TrackedSequence, None] = field(default_factory=dict)


class Liveness:
    def __init__(self) -> None:
        self.running = Silence[TrackedSequence](SILENCE_TICKS)
        self._in_transit = Silence[TrackedSequence](SILENCE_TICKS)  # to an allocator or engine
        self._live_queues = Silence[str](SILENCE_TICKS)
        self._queues: dict[str, _AllocatorQueue] = {}
        self._ticks = 0
        self._delay_ticks = 0.0  # how long the first answer to an attempt has lately taken
        self._sent_ticks: dict[int, int] = {}  # of the unanswered attempts
        self._given_up: OrderedDict[int, int] = OrderedDict()  # the same, after they timed out

    def sent(self, sequence: TrackedSequence) -> None:
        self._sent_ticks[sequence.attempt] = self._ticks
        self._in_transit.heard(sequence)

    def answered(self, attempt: int) -> None:
        """Measures the bus's delay. Even an answer that came too late shows that it is alive."""
        sent_tick = self._sent_ticks.pop(attempt, self._given_up.pop(attempt, None))
        if sent_tick is not None:
            ticks = min(MAX_DELAY_TICKS, max(0, self._ticks - sent_tick - 1))
            self._delay_ticks = max(ticks, (self._delay_ticks + ticks) / 2)  # it falls only slowly

    def queued(self, sequence: TrackedSequence, queue: str) -> None:
        self.forget(sequence)
        sequence.queue = queue
        self._queues[queue].sequences[sequence] = None

    def placed(self, sequence: TrackedSequence) -> None:
        self.forget(sequence)
        self._in_transit.heard(sequence)

    def forget(self, sequence: TrackedSequence) -> None:
        self.running.forget(sequence)
        self._in_transit.forget(sequence)
        self._sent_ticks.pop(sequence.attempt, None)
        if queue := self._queues.get(sequence.queue or ""):
            queue.sequences.pop(sequence, None)
        sequence.queue = None

    def follow(self, news: QueueNews) -> list[TrackedSequence] | None:
        """Returns the queue's sequences if earlier news was lost, and None if this news is old."""
        previous = news.serial - bool(news.queued or news.placed)
        queue = self._queues.setdefault(news.line, _AllocatorQueue(previous))
        if (missed := previous - queue.serial) < 0:
            return None
        queue.serial = news.serial
        self._live_queues.heard(news.line)
        return list(queue.sequences) if missed else []

    def tick(self) -> list[TrackedSequence]:
        """Returns the sequences whose attempts have fallen silent."""
        self._ticks += 1
        silent = self._in_transit.tick(extra_ticks=int(2 * self._delay_ticks))
        if unanswered := [s.attempt for s in silent if s.attempt in self._sent_ticks]:
            self._given_up[unanswered[0]] = self._sent_ticks[unanswered[0]]
            if len(self._given_up) > REMEMBERED_ATTEMPTS:
                self._given_up.popitem(last=False)
        for name in self._live_queues.tick():
            silent += self._queues.pop(name).sequences
        return sorted(silent + self.running.tick(), key=lambda sequence: sequence.attempt)

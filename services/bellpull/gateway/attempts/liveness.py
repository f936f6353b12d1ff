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
REMEMBERED_TICKS = 256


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
        self._sent_ticks: OrderedDict[int, int] = OrderedDict()  # of the unanswered attempts

    def sent(self, sequence: TrackedSequence) -> None:
        self._sent_ticks[sequence.attempt] = self._ticks
        self._in_transit.heard(sequence)

    def answered(self, attempt: int) -> None:
        """Measures the bus's delay, even by an attempt that has been given up."""
        if (sent_tick := self._sent_ticks.pop(attempt, None)) is not None:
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
        if queue := self._queues.get(sequence.queue or ""):
            queue.sequences.pop(sequence, None)
        sequence.queue = None

    def follow(self, news: QueueNews) -> list[TrackedSequence] | None:
        """Returns the queue's sequences if earlier news was lost, and None if this news is old."""
        previous = news.serial - bool(news.queued or news.placed)
        queue = self._queues.setdefault(news.queue_id, _AllocatorQueue(previous))
        if (missed := previous - queue.serial) < 0:
            return None
        queue.serial = news.serial
        self._live_queues.heard(news.queue_id)
        return list(queue.sequences) if missed else []

    def tick(self) -> list[TrackedSequence]:
        """Returns the sequences whose attempts have fallen silent."""
        self._ticks += 1
        silent = self._in_transit.tick(extra_ticks=int(2 * self._delay_ticks))
        while next(iter(self._sent_ticks.values()), self._ticks) < self._ticks - REMEMBERED_TICKS:
            self._sent_ticks.popitem(last=False)
        for name in self._live_queues.tick():
            silent += self._queues.pop(name).sequences
        return sorted(silent + self.running.tick(), key=lambda sequence: sequence.attempt)

"""Gathers new tokens into frames, one frame for each gateway."""

import asyncio

from bellpull.bus.base import Bus
from bellpull.engine.observability.recorder import Recorder
from bellpull.engine.scheduler.batch import FinishedBatch
from bellpull.engine.sequence import Sequence
from bellpull_schemas import subjects
from bellpull_schemas.messages import EngineStatus, Frame, Record, Update

# The work for each message saturates Python long before it saturates the bus. First and last
# tokens do not wait for the interval.
FRAME_INTERVAL_S = 0.015


class Outbox:
    def __init__(self, bus: Bus, status: EngineStatus, recorder: Recorder) -> None:
        self._bus = bus
        self._status = status
        self._recorder = recorder
        self._loop = asyncio.get_running_loop()
        self._updates: dict[Sequence, Update] = {}
        self._sent_at = float("-inf")
        self._timer: asyncio.TimerHandle | None = None

    def _update(self, sequence: Sequence, position: int) -> Update:
        """The sequence's entry in the next frame. A new one starts at `position`."""
        if (update := self._updates.get(sequence)) is None:
            update = self._updates[sequence] = Update(sequence.attempt.id, position)
        return update

    def mention(self, sequence: Sequence) -> Update:
        """Puts it into the next frame, which shows its gateway that the attempt is alive."""
        return self._update(sequence, sequence.position)

    def send(self, finished: list[FinishedBatch], records: list[tuple[Sequence, Record]]) -> None:
        is_urgent = bool(records)
        for batch, result, _, kept, _ in finished:
            for index in kept:
                sequence, position = batch.recipients[index], batch.window.outputs[index].position
                update = self._update(sequence, position)
                update.tokens.append(result.tokens[index])
                if index in result.logprobs:
                    update.logprobs.append(result.logprobs[index])
                is_urgent |= position == sequence.prompt_length
        for sequence, record in records:
            self.mention(sequence).record = record
        wait_s = self._sent_at + FRAME_INTERVAL_S - self._loop.time()
        if is_urgent or wait_s <= 0:
            self.flush()
        elif self._timer is None and self._updates:
            self._timer = self._loop.call_later(wait_s, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for sequence, account in self._recorder.take_accounts():
            self.mention(sequence).account = account
        by_gateway: dict[str, list[Update]] = {}
        pending, self._updates = self._updates, {}
        for sequence, update in pending.items():
            # The end-of-text token waits for the record, which may come a window later.
            if sequence.finish == "stop" and update.record is None:
                self._updates[sequence], update = update, Update(update.attempt, update.position)
            by_gateway.setdefault(sequence.submit.gateway, []).append(update)
        for gateway, updates in by_gateway.items():
            self._sent_at = self._loop.time()
            frame = Frame(self._status.engine, self._status.fingerprint, self._sent_at, updates)
            self._bus.publish(subjects.gateway(gateway), frame)

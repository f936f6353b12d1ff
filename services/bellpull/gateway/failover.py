"""Sees every sequence to its end. No other part of a request's path uses the bus.

After a loss, a silence, a slot given up or a pause, there is one way to go on: the prompt and the
tokens so far go out again as a new attempt. Nothing is called back from here; what happens to a
submission is put in `events`.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from bellpull.bus.base import Bus
from bellpull.bus.silence import Silence
from bellpull.gateway.attempts.liveness import SILENCE_TICKS, Liveness
from bellpull.gateway.attempts.state import (
    Accepted,
    Event,
    Failed,
    Finished,
    Submission,
    Tokens,
    TrackedSequence,
)
from bellpull.gateway.attempts.submit_queue import SubmitQueue
from bellpull.gateway.errors import ApiError, bad_request, unavailable
from bellpull.gateway.fleet import FleetStatus
from bellpull.gateway.limits.ledger import Ledger
from bellpull.gateway.observability.frame_delay import FrameDelay
from bellpull.gateway.observability.metrics import GatewayMetrics
from bellpull.gateway.observability.sequence_stats import SequenceStats
from bellpull.gateway.observability.tracker import RequestTracker
from bellpull.telemetry import tracing
from bellpull.telemetry.stalls import Cause
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.request_log import Outcome

# How long a stopped sequence waits for its record, since an engine's last window may be slow.
RECORD_TICKS = 2
# A sequence may be what kills its engines, and must not go through the whole fleet.
MAX_LOST_ENGINES = 5
# A reply with no limit may start on an engine that has room for this many more tokens.
MIN_ROOM = 256

Sequences = list[TrackedSequence]

log = logging.getLogger(__name__)


def _by_submission(sequences: Iterable[TrackedSequence]) -> dict[Submission, Sequences]:
    grouped: dict[Submission, Sequences] = {}
    for sequence in sequences:
        grouped.setdefault(sequence.submission, []).append(sequence)
    return grouped


def _stats(sequences: Iterable[TrackedSequence]) -> Iterator[SequenceStats]:
    return (sequence.stats for sequence in sequences if sequence.stats)


class Failover:
    def __init__(
        self,
        bus: Bus,
        gateway: str,
        fleet: FleetStatus,
        ledger: Ledger,
        metrics: GatewayMetrics,
        tracker: RequestTracker,
        engine_wait_s: float,
    ) -> None:
        self.events: deque[Event] = deque()
        self._bus = bus
        self.id = gateway
        self._fleet = fleet
        self._ledger = ledger
        self._metrics = metrics
        self._tracker = tracker
        self._engine_wait_s = engine_wait_s
        self._now = asyncio.get_running_loop().time
        self._submissions: dict[Submission, None] = {}
        self._by_attempt: dict[int, TrackedSequence] = {}
        self._next_attempt = 0
        self._unsent = SubmitQueue()
        self._liveness = Liveness()
        self._stopped = Silence[TrackedSequence](RECORD_TICKS)
        patience = SILENCE_TICKS + engine_wait_s / m.TICK_S
        self._unanswered = Silence[Submission](patience)
        self._without_engine = Silence[Submission](patience)
        self._fleet_version = fleet.version
        self._unwanted: set[int] = set()  # attempts that engines still run, their cancels lost
        self._delay = FrameDelay(gateway, self._now())
        metrics.sequences.set_function(lambda: sum(len(s.sequences) for s in self._submissions))

    def start(self, submission: Submission, choices: range, position: int) -> None:
        """Asks for a sequence for each choice, and for their tokens from `position` on."""
        for index, choice in enumerate(choices, submission.submit.prompt_index * len(choices)):
            submission.sequences.append(TrackedSequence(submission, index, choice, position))
        self._submissions[submission] = None
        self.restart(submission)

    def restart(self, submission: Submission) -> None:
        """Submits it as it now is, in place of any earlier attempts."""
        submission.submitted = self._now()
        sequences = [sequence for sequence in submission.sequences if not sequence.is_stopped]
        for sequence in sequences:
            sequence.recoveries += bool(sequence.generated)
            sequence.stats = self._tracker.add_sequence(submission.submit, sequence.index)
        self._cancel(sequences)
        self._submit(sequences)

    def stop(self, sequence: TrackedSequence) -> None:
        """Ends a sequence early, as at a stop string. It is `Finished` when its record comes."""
        if sequence not in sequence.submission.sequences:
            return
        self._cancel([sequence])
        if sequence.engine is None:  # it yielded with its last token
            self._finish(sequence, m.Record("cancelled"))
        else:
            sequence.is_stopped = True
            self._liveness.forget(sequence)
            self._stopped.heard(sequence)

    def abandon(self, submission: Submission) -> None:
        self._cancel(submission.sequences)
        for sequence in list(submission.sequences):
            self._forget(sequence, "cancelled")

    def _cancel(self, sequences: Sequences) -> None:
        if attempts := [sequence.attempt for sequence in sequences if sequence.attempt >= 0]:
            self._bus.publish(subjects.FROM_GATEWAYS, m.Cancel(self.id, attempts))

    def _drop_attempt(self, sequence: TrackedSequence) -> None:
        self._liveness.forget(sequence)
        self._by_attempt.pop(sequence.attempt, None)
        sequence.attempt, sequence.engine = -1, None

    def _forget(self, sequence: TrackedSequence, outcome: Outcome) -> None:
        if sequence.stats:
            sequence.stats.end(sequence.attempt, outcome)
        self._drop_attempt(sequence)
        self._stopped.forget(sequence)
        (submission := sequence.submission).sequences.remove(sequence)
        if not submission.sequences:
            del self._submissions[submission]
            self._unsent.remove(submission)
            self._unanswered.forget(submission)
            self._without_engine.forget(submission)

    def _finish(self, sequence: TrackedSequence, record: m.Record) -> None:
        self._forget(sequence, "stop" if record.finish == "cancelled" else record.finish)
        self.events.append(Finished(sequence.submission, sequence, sequence.add_record(record)))

    def _submit(self, sequences: Sequences) -> None:
        """Gives each a new attempt."""
        for submission, own in _by_submission(sequences).items():
            for sequence in own:
                self._drop_attempt(sequence)
            self._unsent.add(submission)
            self._flush(owner := submission.submit.owner)
            for stats in _stats(sequence for sequence in own if sequence.attempt < 0):
                stats.wait(Cause.RATE_LIMIT if self._ledger.is_overdrawn(owner) else Cause.QUEUE)

    def _flush(self, owner: str) -> None:
        while not self._ledger.is_overdrawn(owner) and (submission := self._unsent.pop(owner)):
            alike: dict[object, Sequences] = {}  # those that one Submit can describe
            for s in submission.sequences:
                if s.attempt < 0:
                    alike.setdefault((s.fingerprint, s.was_lost, s.had_slot), []).append(s)
            for sequences in alike.values():
                self._unsent.spend(owner, self._send(submission, sequences))

    def _send(self, submission: Submission, sequences: Sequences) -> int:
        for sequence in sequences:
            sequence.attempt, self._next_attempt = self._next_attempt, self._next_attempt + 1
            self._by_attempt[sequence.attempt] = sequence
            self._liveness.sent(sequence)
            if sequence.stats:
                sequence.stats.send()
        if not submission.is_unanswered:
            submission.is_unanswered = True
            self._unanswered.heard(submission)
        submit, first = submission.submit, sequences[0]
        room = submit.max_tokens
        if submission.is_open_ended:
            room = min(room, max(len(sequence.generated) for sequence in sequences) + MIN_ROOM)
        if not submit.texts:  # which need room only for the longest
            submit.room = max(submit.room, len(submit.prompt) + room)
        submit = replace(
            submit,
            attempts=[m.Attempt(s.attempt, s.choice, s.generated, s.position) for s in sequences],
            admitted=submission.is_accepted or submit.admitted,
            resumed=first.had_slot,
            fingerprint=first.fingerprint,
            # Load alone must never change a text, so what has only yielded waits without a limit.
            fingerprint_wait_s=self._engine_wait_s if first.was_lost else None,
        )
        return self._bus.publish(subjects.ALLOCATOR, submit, tracing.headers_for(submission.trace))

    def _recover(self, sequences: Sequences) -> None:
        self._cancel(sequences)
        for submission, lost in _by_submission(sequences).items():
            is_awaited = not submission.submit.spare  # a spare often loses its slot
            for sequence in lost:
                sequence.recoveries += 1
                sequence.was_lost |= sequence.engine is not None
                if sequence.stats:
                    sequence.stats.lose(sequence.attempt)
                if sequence.engine and is_awaited:
                    sequence.lost_engines.add(sequence.engine)
            self._metrics.recoveries.inc(len(lost) * is_awaited)
            if any(len(sequence.lost_engines) >= MAX_LOST_ENGINES for sequence in lost):
                message = (
                    f"{MAX_LOST_ENGINES} engines in a row were lost with this request "
                    "before its next token; their logs have the cause"
                )
                self.events.append(Failed(submission, unavailable(message)))
            elif submission.is_unanswered and submission not in self._unanswered:
                self._fail_unserved(submission)
            else:
                if is_awaited:
                    request = submission.submit.request
                    log.info("%s: resubmitting %d of its sequences", request, len(lost))
                self._submit(lost)

    def _fail_unserved(self, submission: Submission) -> None:
        missing, services = self._fleet.missing_engine(submission.submit), self._fleet.services
        why = services.why_none("engine", submission.submit.model) if missing else ""
        why = why or services.why_none("allocator")
        message = (
            f"no {missing or 'allocator'} has answered for {self._engine_wait_s:g} s; "
            f"{why or 'check that one is running and connected to the bus, then retry'}"
        )
        if lacking := self._fleet.lost_stage(submission.submit.model):
            message = f"{lacking}; start `bellpull stage`, then retry"
        self.events.append(Failed(submission, unavailable(message)))

    def _on_answer(self, submission: Submission) -> None:
        submission.is_unanswered = False
        self._unanswered.forget(submission)
        if not submission.is_accepted:
            submission.is_accepted = True
            self.events.append(Accepted(submission))

    def _unplaced(self, attempts: list[int]) -> Sequences:
        """Of the attempts that an allocator names, those that are wanted and on no engine yet."""
        for attempt in attempts:
            self._liveness.answered(attempt)
        return [s for s in map(self._by_attempt.get, attempts) if s and s.engine is None]

    def on_queue_news(self, news: m.QueueNews) -> None:
        if (in_doubt := self._liveness.follow(news)) is None:
            return
        for sequence in (queued := self._unplaced(news.queued)):
            self._liveness.queued(sequence, news.queue_id)
        for sequence in (placed := self._unplaced(news.placed)):
            self._liveness.placed(sequence)
        for stats in _stats(queued):
            stats.wait(Cause.QUEUE)
        for stats in _stats(placed):
            stats.send()
        for submission in _by_submission(queued):
            self._on_answer(submission)
            self._lacks_engine(submission)
        self._recover([sequence for sequence in in_doubt if sequence.queue])

    def on_rejected(self, rejected: m.Rejected) -> None:
        for submission in _by_submission(self._unplaced(rejected.attempts)):
            if not submission.is_accepted:
                message = (
                    f"no slot is free for it and {rejected.limit} {rejected.unit} are waiting; "
                    "retry shortly, or raise --batch or --max-queue"
                )
                self.events.append(Failed(submission, ApiError(429, message, "queue_full")))

    def on_tile_request(self, request: m.TileRequest) -> None:
        sequence = self._by_attempt.get(request.attempt)
        if sequence and (pixels := sequence.submission.pixels.get(request.digest)):
            self._bus.publish(subjects.engine(request.engine), m.TilePixels(request.digest, pixels))

    def on_frame(self, frame: m.Frame) -> None:
        now = self._now()
        self._delay.on_frame(frame, now)
        lost: Sequences = []
        yielded: Sequences = []
        for update in frame.updates:
            sequence, record = self._by_attempt.get(update.attempt), update.record
            if sequence is None:
                self._liveness.answered(update.attempt)
                self._tracker.on_late_update(update)
                if record is None:
                    self._unwanted.add(update.attempt)
                continue
            if sequence.engine is None:
                self._on_slot(sequence, frame.engine)
            elif sequence.engine != frame.engine:
                continue
            if sequence.stats:
                sequence.stats.on_update(update, self._delay, now)
            if sequence.is_stopped:
                self._stopped.heard(sequence)
                if record:
                    self._finish(sequence, record)
                continue
            self._liveness.running.heard(sequence)
            if sequence.submission.is_unanswered:
                self._on_answer(sequence.submission)
            if update.position > sequence.position:  # a frame was lost
                lost.append(sequence)
                continue
            self._take_tokens(sequence, update, frame.fingerprint)
            if record is None:
                continue
            if record.error:
                if sequence.stats:
                    sequence.stats.end_attempt("error")
                self.events.append(Failed(sequence.submission, _api_error(record.error)))
            elif record.finish in ("cancelled", "yielded"):
                sequence.add_record(record)
                (yielded if record.finish == "yielded" else lost).append(sequence)
            else:
                sequence.fingerprint = frame.fingerprint
                self._finish(sequence, record)
        if lost:
            self._recover([sequence for sequence in lost if sequence.engine])
        if yielded:
            self._metrics.yields.inc(sum(not s.submission.submit.spare for s in yielded))
            self._go_on_later(yielded, "yielded")

    def _go_on_later(self, sequences: Sequences, outcome: Outcome) -> None:
        for stats in _stats(sequences):
            stats.end_attempt(outcome)
        self._submit(sequences)

    def _on_slot(self, sequence: TrackedSequence, engine: str) -> None:
        self._liveness.answered(sequence.attempt)
        self._liveness.forget(sequence)
        if sequence.stats:
            sequence.stats.on_slot(sequence.attempt, engine)
            if not sequence.had_slot:
                self._metrics.queue.observe(self._now() - sequence.submission.submitted)
        sequence.engine, sequence.had_slot = engine, True

    def _take_tokens(self, sequence: TrackedSequence, update: m.Update, fingerprint: str) -> None:
        known, submission = sequence.position - update.position, sequence.submission
        if not (tokens := update.tokens[known:]):
            return
        if fingerprint != sequence.fingerprint:
            sequence.fingerprint, submission.submit.weights = fingerprint, m.weights_of(fingerprint)
        sequence.lost_engines.clear()
        sequence.was_lost = False
        in_prompt = max(0, len(submission.submit.prompt) - sequence.position)
        sequence.generated += tokens[in_prompt:]
        sequence.position += len(tokens)
        ends = update.record is not None and update.record.finish == "stop"
        logprobs = update.logprobs[known:]
        self.events.append(Tokens(submission, sequence, tokens, logprobs, in_prompt, ends))

    def tick(self) -> None:
        """Its work grows with the sequences that run, and not with those that wait."""
        self._bus.publish(subjects.FROM_GATEWAYS, m.Heartbeat(self.id))
        self._unwanted.update(sequence.attempt for sequence in self._stopped)
        if self._unwanted:
            self._bus.publish(subjects.FROM_GATEWAYS, m.Cancel(self.id, sorted(self._unwanted)))
            self._unwanted.clear()
        for sequence in self._stopped.tick():
            self._finish(sequence, m.Record("cancelled"))
        self._unanswered.tick()
        self._recover(self._liveness.tick())
        self._pause_overdrawn()
        for owner in self._unsent.tick():
            self._flush(owner)
        for submission in list(self._without_engine):
            if self._fleet.can_load(submission.submit.model):  # however long that takes
                self._without_engine.heard(submission)
        for submission in self._without_engine.tick():
            if self._lacks_engine(submission):
                self._fail_unserved(submission)
        if self._fleet_version != self._fleet.version:
            self._fleet_version = self._fleet.version
            for submission in self._submissions:
                self._lacks_engine(submission)
        self._delay.tick({sequence.engine for sequence in self._liveness.running}, self._now())

    def unserved_models(self) -> set[str]:
        """Those for which sequences are queued, and no engine could run them."""
        return {submission.submit.model for submission in self._without_engine}

    def _pause_overdrawn(self) -> None:
        is_overdrawn = self._ledger.is_overdrawn
        paused = [s for s in self._liveness.running if is_overdrawn(s.submission.submit.tenant)]
        self._cancel(paused)
        for sequence in paused:
            sequence.recoveries += 1  # the engine's record of this attempt is never read
        self._go_on_later(paused, "paused")

    def _lacks_engine(self, submission: Submission) -> bool:
        """Whether it is queued and no engine could run it. The time that this lasts is counted."""
        is_queued = any(sequence.queue for sequence in submission.sequences)
        if not (is_queued and self._fleet.missing_engine(submission.submit)):
            self._without_engine.forget(submission)
        elif submission not in self._without_engine:
            self._without_engine.heard(submission)
        return submission in self._without_engine


def _api_error(error: m.Failure) -> ApiError:
    match error.code:
        case "grammar_failed":
            message = f"the engine refused: the grammar failed: {error.message}"
            return bad_request(message, cause="the grammar failed at the engine")
        case "image_failed":
            return ApiError(500, f"an image could not be encoded: {error.message}")
    return ApiError(500, f"the engine refused: {error.message}")

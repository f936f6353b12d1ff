"""Sees every sequence to its end.

There is one way to recover from everything. Whoever has an attempt names it every tick; after a
gap or a silence, the prompt and the tokens delivered so far go out again as a new attempt.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace
from opentelemetry.context import Context

from bellpull.bus.base import Bus
from bellpull.gateway.errors import ApiError
from bellpull.gateway.job import Job, Track
from bellpull.gateway.metrics import GatewayMetrics
from bellpull.telemetry import tracing
from bellpull.telemetry.spells import Cause, Spells
from bellpull_schemas import messages as m
from bellpull_schemas import subjects

SILENCE_TICKS = 5
# How long a sequence that was cut at a stop string waits for word of its final record.
RECORD_TICKS = 2
# A sequence may be what kills its engines, and must not go through the whole fleet.
MOST_FRUITLESS_ENGINES = 5
# A frame that is later than this, beside the one before it, was held up on the way.
LATE_FRAME_S = 0.005

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        bus: Bus,
        gateway: str,
        can_serve: Callable[[str, str], bool],
        metrics: GatewayMetrics,
        engine_wait_s: float,
    ) -> None:
        self._bus = bus
        self._id = gateway
        self._can_serve = can_serve
        self._metrics = metrics
        self._engine_wait_s = engine_wait_s
        self._now = asyncio.get_running_loop().time
        self._jobs: dict[Job, None] = {}
        self._tracks: dict[int, Track] = {}  # by attempt
        self._next_attempt = 0
        self._last_frames: dict[str, tuple[float, float]] = {}  # sent and received, by engine
        self._ticked = self._now()
        self._overslept = (0.0, 0.0)  # this process's last pause: when it ended, and its length
        metrics.sequences.set_function(lambda: len(self._tracks))

    def spells_for(self, request: str, trace_id: str) -> Spells:
        return Spells(self._id, request, trace_id, partial(self._bus.publish, subjects.STALLS))

    def start(self, job: Job, choices: range, position: int) -> None:
        """Asks for a sequence for each choice, and for their tokens from `position` on."""
        request, trace_id = job.submit.request, tracing.trace_id(job.trace)
        job.tracks = [
            Track(job, choice, position, self.spells_for(request, trace_id), self._now())
            for choice in choices
        ]
        self._jobs[job] = None
        self._submit(job, job.tracks)

    def claim(self, job: Job, request: str, trace: Context) -> None:
        """Makes a spare job a real one, which a client is waiting for."""
        job.submit = replace(job.submit, request=request, spare=False, admitted=True)
        job.trace, job.submitted = trace, self._now()
        if job in self._jobs and (tracks := [track for track in job.tracks if not track.is_cut]):
            self._cancel(tracks)
            for track in tracks:
                track.spells = self.spells_for(request, tracing.trace_id(trace))
                track.heard, track.waits_for = self._now(), Cause.QUEUE
                track.recoveries += bool(track.generated)
            self._submit(job, tracks)

    def count(self, is_placed: bool) -> int:
        """Of the sequences that clients are waiting for."""
        tracks = (track for track in self._tracks.values() if not track.job.submit.spare)
        return sum((track.engine is not None) == is_placed for track in tracks)

    def abandon(self, job: Job) -> None:
        if job in self._jobs:
            self._cancel(job.tracks)
            for track in list(job.tracks):
                self._forget(track)

    def fail_all(self, error: ApiError) -> None:
        for job in list(self._jobs):
            self._fail(job, error)

    def _fail(self, job: Job, error: ApiError) -> None:
        self.abandon(job)
        job.listener.on_error(error)

    def _cancel(self, tracks: Iterable[Track]) -> None:
        attempts = [track.attempt for track in tracks]
        self._bus.publish(subjects.FROM_GATEWAYS, m.Cancel(self._id, attempts))

    def _forget(self, track: Track) -> None:
        self._account_wait(track)
        track.spells.close()
        del self._tracks[track.attempt]
        track.job.tracks.remove(track)
        if not track.job.tracks:
            del self._jobs[track.job]

    def _submit(self, job: Job, tracks: list[Track]) -> None:
        attempts = []
        for track in tracks:
            self._tracks.pop(track.attempt, None)
            track.attempt, track.engine, track.silent_ticks = self._next_attempt, None, 0
            self._next_attempt += 1
            self._tracks[track.attempt] = track
            attempts.append(m.Attempt(track.attempt, track.choice, track.generated, track.position))
        fingerprint = next((t.fingerprint for t in tracks if t.fingerprint), None)
        submit = replace(
            job.submit,
            attempts=attempts,
            admitted=job.is_accepted or job.submit.admitted,
            fingerprint=fingerprint,
        )
        self._bus.publish(subjects.ALLOCATOR, submit, tracing.headers_for(job.trace))

    def _recover(self, tracks: list[Track]) -> None:
        if not tracks:
            return
        self._cancel(tracks)
        by_job: dict[Job, list[Track]] = {}
        for track in tracks:
            by_job.setdefault(track.job, []).append(track)
            track.recoveries += 1
            if track.engine and not track.job.submit.spare:  # which is often turned out
                track.fruitless_engines.add(track.engine)
            track.waits_for = Cause.RECOVERY
        self._metrics.recoveries.inc(sum(not track.job.submit.spare for track in tracks))
        for job, lost in by_job.items():
            if any(len(track.fruitless_engines) >= MOST_FRUITLESS_ENGINES for track in lost):
                message = (
                    f"{MOST_FRUITLESS_ENGINES} engines in a row were lost with this request "
                    "before its next token; their logs have the cause"
                )
                self._fail(job, ApiError(503, message, "unavailable"))
                continue
            if job not in self._jobs:  # it went down with another prompt of its request
                continue
            if not job.submit.spare:
                log.info("%s: resubmitting %d of its sequences", job.submit.request, len(lost))
            self._submit(job, lost)

    def _accept(self, track: Track) -> None:
        track.silent_ticks = 0
        if not track.job.is_accepted:
            track.job.is_accepted = True
            track.job.listener.on_accepted()

    def on_queued(self, queued: m.Queued) -> None:
        for track in filter(None, map(self._tracks.get, queued.attempts)):
            if track.engine is None:
                self._accept(track)
                if self._can_serve(track.job.submit.model, track.job.submit.token_ids):
                    track.job.unserved_ticks = 0

    def on_rejected(self, rejected: m.Rejected) -> None:
        track = next(filter(None, map(self._tracks.get, rejected.attempts)), None)
        if track and not track.job.is_accepted:
            message = (
                f"every slot is busy and {rejected.limit} requests are waiting; retry shortly, "
                "or raise --batch or --max-queue"
            )
            self._fail(track.job, ApiError(429, message, "queue_full"))

    def on_frame(self, frame: m.Frame) -> None:
        now = self._now()
        sent, received = self._last_frames.get(frame.engine, (frame.sent_s, now))
        self._last_frames[frame.engine] = (frame.sent_s, now)
        # A difference of differences, so the two clocks need not agree.
        late_s = (now - received) - (frame.sent_s - sent)
        lost = []
        for update in frame.updates:
            track = self._tracks.get(update.attempt)
            if track is None or track.engine not in (None, frame.engine):
                continue
            if track.is_cut:
                track.silent_ticks = 0  # its last window may be a slow one
                if update.record:
                    self._end(track, update.record)
                continue
            self._accept(track)
            track.job.unserved_ticks = 0
            self._account(track, now, late_s, bool(update.tokens))
            track.engine = frame.engine
            if not self._take(track, update, frame.fingerprint):
                lost.append(track)
        self._recover([track for track in lost if track.attempt in self._tracks])

    def _take(self, track: Track, update: m.Update, fingerprint: str) -> bool:
        """False if the attempt is of no more use."""
        known = track.position - update.position
        if known < 0:
            return False
        if tokens := update.tokens[known:]:
            track.fingerprint = fingerprint
            track.fruitless_engines.clear()
            ends = update.record is not None and update.record.finish == "stop"
            goes_on = track.job.listener.on_tokens(track, tokens, update.logprobs[known:], ends)
            if track.job not in self._jobs:  # the listener gave it up
                return True
            track.generated += tokens[max(0, len(track.job.submit.prompt) - track.position) :]
            track.position += len(tokens)
            if not goes_on:
                track.is_cut = True
                self._cancel([track])
        if (record := update.record) is None:
            return True
        if record.finish == "error":
            status = 400 if record.error.startswith("the grammar") else 500
            self._fail(track.job, ApiError(status, f"the engine refused: {record.error}"))
        elif record.finish == "cancelled" and not track.is_cut:
            return False
        else:
            self._end(track, record)
        return True

    def _end(self, track: Track, record: m.Record) -> None:
        self._forget(track)
        track.job.listener.on_end(track, record)

    def _account(self, track: Track, now: float, late_s: float, has_tokens: bool) -> None:
        if track.job.submit.spare:
            return
        elapsed_s = now - track.heard
        if track.waits_for is Cause.QUEUE:
            self._metrics.queue.observe(now - track.job.submitted)
        if track.waits_for:
            self._account_wait(track)
            if track.waits_for is Cause.QUEUE or has_tokens:
                track.waits_for = None
            return
        losses: dict[tuple[Cause, int | None], float] = {}
        if (late_s := min(late_s, elapsed_s)) > LATE_FRAME_S:
            # If this process missed its own tick as well, the bus is not to blame.
            paused_until, paused_s = self._overslept
            paused_s = paused_s if paused_until > track.heard else 0.0
            paused_s = max(paused_s, now - self._ticked - m.TICK_S)
            losses[Cause.STARVED_CPU if paused_s > late_s / 2 else Cause.BUS, None] = late_s
        track.spells.add(elapsed_s, losses)
        track.heard = now

    def _account_wait(self, track: Track) -> None:
        if track.waits_for and not track.job.submit.spare:
            now = self._now()
            track.spells.add(now - track.heard, {(track.waits_for, None): now - track.heard})
            track.heard = now

    def tick(self) -> None:
        now = self._now()
        if (overslept_s := now - self._ticked - m.TICK_S) > LATE_FRAME_S:
            self._overslept = (now, overslept_s)
        self._ticked = now
        live = [attempt for attempt, track in self._tracks.items() if not track.is_cut]
        self._bus.publish(subjects.FROM_GATEWAYS, m.Heartbeat(self._id, live, self._next_attempt))
        for job in list(self._jobs):
            job.unserved_ticks += 1
            if job.unserved_ticks > SILENCE_TICKS + self._engine_wait_s / m.TICK_S:
                self._fail(job, self._unserved(job))
        silent = []
        for track in list(self._tracks.values()):
            track.silent_ticks += 1
            self._account_wait(track)
            if track.is_cut and track.silent_ticks > RECORD_TICKS:
                self._end(track, m.Record("cancelled"))
            elif track.silent_ticks > SILENCE_TICKS:
                silent.append(track)
        self._recover(silent)
        in_use = {track.engine for track in self._tracks.values()}
        self._last_frames = {e: times for e, times in self._last_frames.items() if e in in_use}

    def _unserved(self, job: Job) -> ApiError:
        has_engine = self._can_serve(job.submit.model, job.submit.token_ids)
        missing = "allocator" if has_engine else f"engine for {job.submit.model!r}"
        message = (
            f"no {missing} has answered for {self._engine_wait_s:g} s; check that one is "
            "running and connected to the bus, then retry"
        )
        return ApiError(503, message, "unavailable")

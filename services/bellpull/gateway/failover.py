"""Sees every sequence to its end.

There is one way to go on after anything: a loss, a silence, a slot given up or a pause. The prompt
and the tokens delivered so far go out again as a new attempt.
"""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace
from opentelemetry.context import Context

from bellpull.bus.base import Bus
from bellpull.gateway.catalog import Catalog
from bellpull.gateway.errors import ApiError, bad_request
from bellpull.gateway.fleet.job import Job, Track
from bellpull.gateway.fleet.lateness import Lateness
from bellpull.gateway.fleet.pacing import Pacer
from bellpull.gateway.fleet.silence import SILENCE_TICKS, Silence
from bellpull.gateway.fleet.wait import Wait
from bellpull.gateway.limits.ledger import Ledger
from bellpull.gateway.observability.metrics import GatewayMetrics
from bellpull.gateway.observability.totals import added_up
from bellpull.telemetry import tracing
from bellpull.telemetry.stalls import Cause, StallDetector
from bellpull_schemas import messages as m
from bellpull_schemas import subjects

# How long a sequence that was cut at a stop string waits for word of its final record.
RECORD_TICKS = 2
# A sequence may be what kills its engines, and must not go through the whole fleet.
MOST_FRUITLESS_ENGINES = 5
# A reply with no limit may start on an engine that has room for this many more tokens.
LEAST_ROOM = 256

log = logging.getLogger(__name__)


def _by_job(tracks: Iterable[Track]) -> dict[Job, list[Track]]:
    grouped: dict[Job, list[Track]] = {}
    for track in tracks:
        grouped.setdefault(track.job, []).append(track)
    return grouped


class Dispatcher:
    def __init__(
        self,
        bus: Bus,
        gateway: str,
        catalog: Catalog,
        ledger: Ledger,
        metrics: GatewayMetrics,
        engine_wait_s: float,
    ) -> None:
        self._bus = bus
        self._id = gateway
        self._catalog = catalog
        self._ledger = ledger
        self._metrics = metrics
        self._engine_wait_s = engine_wait_s
        self._now = asyncio.get_running_loop().time
        self._jobs: dict[Job, None] = {}
        self._tracks: dict[int, Track] = {}  # by attempt
        self._next_attempt = 0
        self._silence = Silence()
        self._lateness = Lateness()
        self._pacer = Pacer(self._send, ledger.is_overdrawn)
        self._unwanted: set[int] = set()  # attempts that engines still run, their cancels lost
        self._stranded: dict[Job, int] = {}  # no engine can run these; by the tick, oldest first
        self._catalog_version = catalog.version
        metrics.sequences.set_function(lambda: sum(len(job.tracks) for job in self._jobs))

    def stall_detector(self, request: str, trace_id: str, tenant: str) -> StallDetector:
        publish = partial(self._bus.publish, subjects.STALLS)
        return StallDetector(self._id, request, trace_id, tenant, publish)

    def _stall_detector_of(self, job: Job) -> StallDetector:
        return self.stall_detector(
            job.submit.request, tracing.trace_id(job.trace), job.submit.tenant
        )

    def start(self, job: Job, choices: range, position: int) -> None:
        """Asks for a sequence for each choice, and for their tokens from `position` on."""
        job.tracks = [
            Track(job, n, position, self._stall_detector_of(job), self._now()) for n in choices
        ]
        self._jobs[job] = None
        self._submit(job, list(job.tracks), Cause.QUEUE)

    def claim(self, job: Job, request: str, trace: Context) -> None:
        """Makes a spare job a real one, which a client is waiting for."""
        job.submit = replace(job.submit, request=request, spare=False, admitted=True)
        job.trace, job.submitted = trace, self._now()
        if job in self._jobs and (tracks := [track for track in job.tracks if not track.is_cut]):
            self._cancel(tracks)
            self._pacer.remove(job)
            for track in tracks:
                track.stalls, track.heard = self._stall_detector_of(job), self._now()
                track.recoveries += bool(track.generated)
            self._submit(job, tracks, Cause.QUEUE)

    def count(self, is_placed: bool) -> int:
        """Of the sequences that clients are waiting for."""
        tracks = (track for job in self._jobs if not job.submit.spare for track in job.tracks)
        return sum((track.engine is not None) == is_placed for track in tracks)

    def abandon(self, job: Job) -> None:
        if job in self._jobs:
            self._cancel(job.tracks)
            self._pacer.remove(job)
            for track in list(job.tracks):
                self._forget(track)

    def fail_all(self, error: ApiError) -> None:
        for job in list(self._jobs):
            self._fail(job, error)

    def _fail(self, job: Job, error: ApiError) -> None:
        self.abandon(job)
        job.listener.on_error(error)

    def _cancel(self, tracks: Iterable[Track]) -> None:
        if attempts := [track.attempt for track in tracks if track.attempt >= 0]:
            self._bus.publish(subjects.FROM_GATEWAYS, m.Cancel(self._id, attempts))

    def _drop_attempt(self, track: Track) -> None:
        self._silence.forget(track)
        self._tracks.pop(track.attempt, None)
        track.attempt, track.engine = -1, None

    def _stop_waiting(self, track: Track) -> None:
        if track.wait:
            track.wait.leave()
            track.wait, track.heard = None, self._now()

    def _forget(self, track: Track) -> None:
        self._stop_waiting(track)
        self._drop_attempt(track)
        track.stalls.close()
        track.job.tracks.remove(track)
        if not track.job.tracks:
            del self._jobs[track.job]
            self._stranded.pop(track.job, None)

    def _submit(self, job: Job, tracks: list[Track], cause: Cause) -> None:
        newly = [track for track in tracks if not track.wait or track.wait.cause is not cause]
        for track in newly:
            self._stop_waiting(track)
        if newly and not job.submit.spare:
            wait = Wait(
                cause, self._stall_detector_of(job), max(t.heard for t in newly), len(newly)
            )
            for track in newly:
                track.wait = wait
        for track in tracks:
            self._drop_attempt(track)
        self._pacer.add(job, tracks)

    def _send(self, job: Job, tracks: list[Track]) -> int:
        alike: dict[object, list[Track]] = {}
        for track in tracks:
            alike.setdefault((track.fingerprint, track.was_lost, track.had_slot), []).append(track)
        return sum(self._send_alike(job, group) for group in alike.values())

    def _send_alike(self, job: Job, tracks: list[Track]) -> int:
        attempts = []
        for track in tracks:
            track.attempt, self._next_attempt = self._next_attempt, self._next_attempt + 1
            self._tracks[track.attempt] = track
            self._silence.sent(track)
            attempts.append(m.Attempt(track.attempt, track.choice, track.generated, track.position))
        if job.unanswered_since is None:
            job.unanswered_since = self._silence.ticks
        submit = job.submit
        reply_room = max(len(track.generated) for track in tracks) + LEAST_ROOM
        reply_room = min(reply_room, submit.max_tokens) if job.is_open_ended else submit.max_tokens
        submit.room = max(submit.room, len(submit.prompt) + reply_room)
        submit = replace(
            submit,
            attempts=attempts,
            admitted=job.is_accepted or submit.admitted,
            resumed=tracks[0].had_slot,
            fingerprint=tracks[0].fingerprint,
            # Load alone must never change a text, so what has only yielded waits without a limit.
            twin_wait_s=self._engine_wait_s if tracks[0].was_lost else None,
        )
        return self._bus.publish(subjects.ALLOCATOR, submit, tracing.headers_for(job.trace))

    def _resume(self, tracks: list[Track], cause: Cause) -> None:
        for job, own in _by_job(tracks).items():
            if job in self._jobs:  # or it went down with another prompt of its request
                self._submit(job, own, cause)

    def _recover(self, tracks: list[Track]) -> None:
        self._cancel(tracks)
        for track in tracks:
            track.recoveries += 1
            track.was_lost |= track.engine is not None
            if track.engine and not track.job.submit.spare:  # which is often turned out
                track.fruitless_engines.add(track.engine)
        self._metrics.recoveries.inc(sum(not track.job.submit.spare for track in tracks))
        for job, lost in _by_job(tracks).items():
            if job not in self._jobs:  # it went down with another prompt of its request
                continue
            if any(len(track.fruitless_engines) >= MOST_FRUITLESS_ENGINES for track in lost):
                message = (
                    f"{MOST_FRUITLESS_ENGINES} engines in a row were lost with this request "
                    "before its next token; their logs have the cause"
                )
                self._fail(job, ApiError(503, message, "unavailable"))
            elif job.unanswered_since is not None and self._is_overdue(job.unanswered_since):
                self._fail(job, self._unserved(job))
            else:
                if not job.submit.spare:
                    log.info("%s: resubmitting %d of its sequences", job.submit.request, len(lost))
                self._submit(job, lost, Cause.RECOVERY)

    def _is_overdue(self, since_tick: int) -> bool:
        waited_ticks = self._silence.ticks - since_tick
        return waited_ticks > SILENCE_TICKS + self._engine_wait_s / m.TICK_S

    def _accept(self, job: Job) -> None:
        job.unanswered_since = None
        if not job.is_accepted:
            job.is_accepted = True
            job.listener.on_accepted()

    def on_queue_news(self, news: m.QueueNews) -> None:
        if (in_doubt := self._silence.follow(news)) is None:
            return
        for attempt in news.queued:
            if (track := self._tracks.get(attempt)) is None:
                self._silence.heard_too_late(attempt)
            elif track.engine is None:
                self._silence.queued(track, news.line)
        for track in filter(None, map(self._tracks.get, news.placed)):
            self._silence.heard(track)
        for job in _by_job(filter(None, map(self._tracks.get, news.queued))):
            self._accept(job)
            self._check_stranding(job)
        self._recover([track for track in in_doubt if track.line])

    def on_rejected(self, rejected: m.Rejected) -> None:
        track = next(filter(None, map(self._tracks.get, rejected.attempts)), None)
        if track is None:
            self._silence.heard_too_late(rejected.attempts[0])
        elif not track.job.is_accepted:
            message = (
                f"no slot is free for it and {rejected.limit} {rejected.unit} are waiting; "
                "retry shortly, or raise --batch or --max-queue"
            )
            self._fail(track.job, ApiError(429, message, "queue_full"))

    def on_tile_request(self, request: m.TileRequest) -> None:
        track = self._tracks.get(request.attempt)
        if track and (pixels := track.job.pixels.get(request.digest)):
            self._bus.publish(subjects.engine(request.engine), m.TilePixels(request.digest, pixels))

    def on_frame(self, frame: m.Frame) -> None:
        now = self._now()
        late_s = self._lateness.of(frame, now)
        lost: list[Track] = []
        yielded: list[Track] = []
        for update in frame.updates:
            if (track := self._tracks.get(update.attempt)) is None:
                self._silence.heard_too_late(update.attempt)
                if update.record is None:
                    self._unwanted.add(update.attempt)
                continue
            if track.engine not in (None, frame.engine):
                continue
            self._silence.heard(track)
            if track.is_cut:
                if update.record:
                    self._end(track, update.record)
                continue
            self._accept(track.job)
            self._account(track, now, late_s, bool(update.tokens))
            track.engine, track.had_slot = frame.engine, True
            if not self._take(track, update, frame.fingerprint):
                has_yielded = update.record and update.record.finish == "yielded"
                (yielded if has_yielded else lost).append(track)
        if lost:
            self._recover([track for track in lost if track.attempt in self._tracks])
        if yielded:
            self._metrics.yields.inc(sum(not track.job.submit.spare for track in yielded))
            self._resume(yielded, Cause.QUEUE)

    def _take(self, track: Track, update: m.Update, fingerprint: str) -> bool:
        """False if the attempt is of no more use."""
        known, job = track.position - update.position, track.job
        if known < 0:
            return False
        if tokens := update.tokens[known:]:
            if fingerprint != track.fingerprint:
                track.fingerprint, job.submit.weights = fingerprint, m.weights_of(fingerprint)
            track.fruitless_engines.clear()
            track.was_lost = False
            ends = update.record is not None and update.record.finish == "stop"
            goes_on = job.listener.on_tokens(track, tokens, update.logprobs[known:], ends)
            if job not in self._jobs:  # the listener gave it up
                return True
            track.generated += tokens[max(0, len(job.submit.prompt) - track.position) :]
            track.position += len(tokens)
            if not goes_on:
                track.is_cut = True
                self._cancel([track])
        if (record := update.record) is None:
            return True
        if record.error:
            self._fail(job, _refusal(record.error))
        elif record.finish in ("cancelled", "yielded") and not track.is_cut:
            track.count_lookups(record)
            if record.finish == "yielded" and track.generated:
                track.yielded = added_up(track.yielded, record)
            return False
        else:
            self._end(track, record)
        return True

    def _end(self, track: Track, record: m.Record) -> None:
        self._forget(track)
        track.count_lookups(record)
        whole = replace(added_up(track.yielded, record), lookups=track.lookups)
        track.job.listener.on_end(track, whole)

    def _account(self, track: Track, now: float, late_s: float, has_tokens: bool) -> None:
        if wait := track.wait:
            if wait.cause is Cause.QUEUE and not track.generated:
                self._metrics.queue.observe(now - track.job.submitted)
            if wait.cause is not Cause.RECOVERY or has_tokens:
                self._stop_waiting(track)
        elif not track.job.submit.spare:
            track.stalls.add(now - track.heard, self._lateness.losses(late_s, track.heard, now))
            track.heard = now

    def tick(self) -> None:
        """Its work grows with the sequences that run, and not with those that wait."""
        self._bus.publish(subjects.FROM_GATEWAYS, m.Heartbeat(self._id))
        silent = [track for track in self._silence.tick() if not track.is_cut]
        for track in [track for track in self._silence.watched if track.is_cut]:
            self._unwanted.add(track.attempt)
            if track.silent_ticks > RECORD_TICKS:  # its last window may be a slow one
                self._end(track, m.Record("cancelled"))
        if self._unwanted:
            self._bus.publish(subjects.FROM_GATEWAYS, m.Cancel(self._id, sorted(self._unwanted)))
            self._unwanted.clear()
        self._recover(silent)
        self._pause_overdrawn()
        self._pacer.tick()
        self._fail_stranded()
        self._lateness.tick({track.engine for track in self._silence.watched})

    def _pause_overdrawn(self) -> None:
        running = [track for track in self._silence.watched if track.engine and not track.is_cut]
        paused = [track for track in running if self._ledger.is_overdrawn(track.job.submit.tenant)]
        self._cancel(paused)
        for track in paused:
            track.recoveries += 1  # the engine's record of this attempt is never read
        self._resume(paused, Cause.RATE_LIMIT)

    def _check_stranding(self, job: Job) -> bool:
        if any(track.line for track in job.tracks) and self._catalog.lacks_for(job.submit):
            self._stranded.setdefault(job, self._silence.ticks)
            return True
        self._stranded.pop(job, None)
        return False

    def _fail_stranded(self) -> None:
        if self._catalog_version != self._catalog.version:
            self._catalog_version = self._catalog.version
            for job in self._jobs:
                self._check_stranding(job)
        while self._stranded:
            job, since = next(iter(self._stranded.items()))
            if not self._is_overdue(since):
                break
            if self._check_stranding(job):
                self._fail(job, self._unserved(job))

    def _unserved(self, job: Job) -> ApiError:
        message = (
            f"no {self._catalog.lacks_for(job.submit) or 'allocator'} has answered for "
            f"{self._engine_wait_s:g} s; check that one is running and connected to the bus, "
            "then retry"
        )
        return ApiError(503, message, "unavailable")


def _refusal(error: m.Failure) -> ApiError:
    match error.code:
        case "grammar_failed":
            message = f"the engine refused: the grammar failed: {error.message}"
            return bad_request(message, cause="the grammar failed at the engine")
        case "image_failed":
            return ApiError(500, f"an image could not be encoded: {error.message}")
    return ApiError(500, f"the engine refused: {error.message}")

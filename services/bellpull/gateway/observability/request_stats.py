"""Where one request's time goes, from its arrival until its engines have had their last word."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from bellpull.gateway.observability.attempt_stats import AttemptStats
from bellpull.gateway.observability.outages import Outages, Wait
from bellpull.gateway.observability.spans import RequestSpans
from bellpull.gateway.observability.waits import Waits
from bellpull.telemetry.stalls import MOST_STALLS, StallDetector, added, ranked
from bellpull_schemas.losses import Account, Loss
from bellpull_schemas.messages import KeyUsage
from bellpull_schemas.request_log import AttemptSummary, Phase, RequestStall, RequestSummary

# How long an attempt that the gateway has ended waits for its engine's account.
LAST_WORD_S = 2.0
# Of a request's attempts, the first so many are listed, and as many again of those that were lost.
LISTED_ATTEMPTS = 16

_FURTHEST_FIRST: tuple[Phase, ...] = ("decode", "prompt", "queue")
_Tally = dict[tuple[str, int | None, str, str], float]  # ms, by all other fields of a Loss


@dataclass
class SharedStats:
    """What the stats of all of a gateway's requests have in common."""

    gateway: str
    outages: Outages
    changed: dict[str, None] = field(default_factory=dict)  # requests, in that order
    sequences: Counter[Phase] = field(default_factory=Counter)
    awaited: dict[int, Callable[[Account], None]] = field(default_factory=dict)  # by attempt


def _tally(losses: Iterable[Loss]) -> _Tally:
    tally: _Tally = defaultdict(float)
    for loss in losses:
        tally[loss.cause, loss.stage, loss.link, loss.service] += loss.lost_ms
    return tally


def _largest(stalls: list[RequestStall]) -> list[RequestStall]:
    return sorted(stalls, key=lambda s: (not s.stall.is_ongoing, -s.stall.lost_ms))[:MOST_STALLS]


class RequestStats:
    def __init__(
        self, shared: SharedStats, summary: RequestSummary, spans: RequestSpans | None
    ) -> None:
        self.shared = shared
        self.spans = spans
        self.note_change = partial(shared.changed.setdefault, summary.id, None)
        self.reader = StallDetector(self.note_change)  # for a client that does not read
        self._summary = summary  # of what is settled
        self._loop = asyncio.get_running_loop()
        self._waits = Waits(shared.outages, shared.gateway)
        self._sequences: Counter[Phase] = Counter()
        self._phase_since = self._loop.time() - (summary.as_of - summary.arrived)
        self._unsettled: dict[AttemptStats, None] = {}
        # Attempts that run side by side lose the same seconds, and those that follow each other do
        # not. So each runs in a free *lane*, and the request has lost what its worst lane has.
        self._lanes: list[_Tally] = []
        self._free_lanes: list[int] = []
        self._given_up: list[int] = []  # attempts that had no slot
        self.note_change()

    @property
    def model(self) -> str:
        return self._summary.model

    @model.setter
    def model(self, name: str) -> None:
        self._summary.model = self._waits.model = name

    @property
    def is_settled(self) -> bool:
        return self._summary.phase is None and not self._unsettled

    @property
    def is_waiting(self) -> bool:
        return self._waits.is_waiting

    @property
    def is_running(self) -> bool:
        return self._summary.phase in ("prompt", "decode")

    def move_sequence(self, old: Phase | None, new: Phase | None) -> None:
        for counts in (self._sequences, self.shared.sequences):
            if old:
                counts[old] -= 1
            if new:
                counts[new] += 1
        self._enter(next((phase for phase in _FURTHEST_FIRST if self._sequences[phase]), "send"))

    def _enter(self, phase: Phase | None) -> None:
        summary = self._summary
        if summary.phase not in (None, phase):
            now = self._loop.time()
            summary.phase_ms, summary.phase, self._phase_since = self._phase_ms(now), phase, now
        self.note_change()

    def _phase_ms(self, now: float) -> dict[Phase, float]:
        so_far, phase = self._summary.phase_ms, self._summary.phase
        return added(so_far, {phase: (now - self._phase_since) * 1e3}) if phase else so_far

    def move_wait(self, old: Wait | None, new: Wait | None, at: float | None = None) -> None:
        now = self._loop.time()
        if stall := self._waits.move(old, new, now if at is None else at, now):
            self._summary.stalls = _largest([*self._summary.stalls, stall])
        self.note_change()

    def add_attempt(self, attempt: int, sequence: int, number: int, engine: str) -> AttemptStats:
        if not self._free_lanes:
            self._free_lanes.append(len(self._lanes))
            self._lanes.append({})
        stats = AttemptStats(
            id=attempt,
            sequence=sequence,
            number=number,
            engine=engine,
            lane=self._free_lanes.pop(),
            delays=StallDetector(self.note_change),
            first_heard=self._loop.time(),
            heard=self._loop.time(),
        )
        self._unsettled[stats] = None
        self._summary.attempt_count += 1
        return stats

    def free_lane(self, attempt: AttemptStats) -> None:
        self._free_lanes.append(attempt.lane)

    def end_attempt(self, attempt: AttemptStats) -> None:
        """What a lost attempt's engine says later is of a time that the request did not wait."""
        if attempt.has_last_word or attempt.outcome == "lost":
            self._settle(attempt)
        else:
            self.shared.awaited[attempt.id] = partial(self._on_late_account, attempt)
            self._loop.call_later(LAST_WORD_S, self._settle, attempt)

    def listen_for(self, attempt: int) -> None:
        """One that was given up before it had a slot may get one yet, and export windows."""
        if spans := self.spans:
            self._given_up.append(attempt)
            self.shared.awaited[attempt] = lambda late: spans.unheard(
                attempt, late.placed, time.time()
            )

    def complete(self, summary: RequestSummary) -> None:
        """Call it once it is settled."""
        if self._given_up:
            self._loop.call_later(LAST_WORD_S, self._stop_listening, summary)
        else:
            self._stop_listening(summary)

    def _stop_listening(self, summary: RequestSummary) -> None:
        for attempt in self._given_up:
            self.shared.awaited.pop(attempt, None)
        if self.spans:
            self.spans.complete(summary)

    def _on_late_account(self, attempt: AttemptStats, account: Account) -> None:
        attempt.account, attempt.has_last_word = account, account.ended is not None
        if attempt.has_last_word:
            self._settle(attempt)

    def _settle(self, attempt: AttemptStats) -> None:
        if attempt not in self._unsettled:
            return
        del self._unsettled[attempt]
        summary = self._summary
        self.shared.awaited.pop(attempt.id, None)
        if losses := attempt.losses:
            self._lanes[attempt.lane] = added(self._lanes[attempt.lane], _tally(losses))
            summary.stalls = _largest(summary.stalls + attempt.stalls(self.shared.gateway))
        summary.attempts = self._with_attempts([attempt])
        summary.unaccounted_engines = self._with_unaccounted([attempt])
        if self.spans:
            self.spans.attempt(attempt)
        self.note_change()

    def settle_now(self) -> None:
        """For a gateway that closes, and so will hear no more."""
        for attempt in [attempt for attempt in self._unsettled if attempt.outcome != "running"]:
            self._settle(attempt)

    def _with_unaccounted(self, more: Iterable[AttemptStats]) -> list[str]:
        engines = (attempt.engine for attempt in more if not attempt.is_accounted_for)
        return sorted({*self._summary.unaccounted_engines, *engines})

    def _with_attempts(self, more: Iterable[AttemptStats]) -> list[AttemptSummary]:
        listed = list(self._summary.attempts)
        for attempt in more:
            if len(listed) < LISTED_ATTEMPTS * (2 if attempt.outcome == "lost" else 1):
                listed.append(attempt.summary())
        return listed

    def end(self, status: int, error: str, usage: KeyUsage | None = None) -> None:
        summary = self._summary
        summary.status, summary.error = status, error
        if usage:
            summary.prompt_tokens, summary.cached_tokens = usage.prompt_tokens, usage.cached_tokens
            summary.generated_tokens = usage.generated_tokens
        self.reader.close()
        self._enter(None)

    def summary(self) -> RequestSummary:
        now, gateway, settled = self._loop.time(), self.shared.gateway, self._summary
        waited, ongoing = self._waits.so_far(now)
        stalls = [*settled.stalls, *(RequestStall(s, gateway, "") for s in self.reader.stalls)]
        stalls += [stall for attempt in self._unsettled for stall in attempt.stalls(gateway)]
        lost = added(self._worst_of_lanes(), _tally(ranked(added(waited, self.reader.lost))))
        settled.version += 1
        return replace(
            settled,
            as_of=time.time(),
            phase_ms={phase: round(ms, 1) for phase, ms in self._phase_ms(now).items()},
            attempts=self._with_attempts(self._unsettled),
            losses=[
                Loss(cause, stage, round(ms, 1), link, service)
                for (cause, stage, link, service), ms in sorted(lost.items(), key=lambda i: -i[1])
            ],
            stalls=_largest(stalls),
            wait=ongoing,
            unaccounted_engines=self._with_unaccounted(self._unsettled),
        )

    def _worst_of_lanes(self) -> _Tally:
        lanes, worst = list(self._lanes), _Tally()
        for attempt in self._unsettled:
            lanes[attempt.lane] = added(lanes[attempt.lane], _tally(attempt.losses))
        for tally in lanes:
            for blame, lost_ms in tally.items():
                worst[blame] = max(lost_ms, worst.get(blame, 0.0))
        return worst

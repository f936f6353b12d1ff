"""Names the causes of a window's lost time, from its timings and its size alone."""

from collections import defaultdict, deque
from dataclasses import dataclass

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.executor.base import WarmUp
from bellpull.engine.observability.costs import SLOW_FACTOR, CostModel, WindowSize
from bellpull.engine.scheduler.batch import Batch, FinishedBatch
from bellpull.telemetry.stalls import Blame, Cause
from bellpull_schemas.window import StageTiming, WindowResult

# A wake-up, a hand-off or a turn of the scheduler that is quicker than this is no loss.
NEGLIGIBLE_S = 0.001
# A stage that takes this many times the stages' average holds the others up.
LOPSIDED = 1.25
REMEMBERED_VISITS = 64

Tally = defaultdict[Blame, float]  # lost seconds


@dataclass
class StageVisit:
    """The time that one window spent at one stage, and how much of it was lost to what."""

    start: float
    end: float
    losses: dict[Blame, float]
    prefill_s: float  # spent on prefill rows, which is a loss only to other requests
    prefill_rows: dict[str, int]  # by request

    def charge(self, tally: Tally, request: str | None) -> None:
        for blame, lost_s in self.losses.items():
            tally[blame] += lost_s
        if self.prefill_s:
            own = self.prefill_rows.get(request or "", 0) / sum(self.prefill_rows.values())
            if own < 1:
                tally[Cause.PROMPT, None] += self.prefill_s * (1 - own)


@dataclass
class WindowAnalysis:
    finished: FinishedBatch
    group_free: float  # when its group's previous window came back, or this one began if earlier
    visits: list[StageVisit]
    usual_s: list[float]  # by stage, for a window of this size
    drafting_s: float = 0.0  # how long making its drafts may have taken without being a loss


class CauseFinder:
    def __init__(self, config: SchedulerConfig, warm_up: WarmUp) -> None:
        self._groups = config.groups
        self._costs = [
            CostModel((rows, _cost_s(timings[stage])) for rows, timings in warm_up)
            for stage in range(config.stages)
        ]
        self._visits = [deque[StageVisit](maxlen=REMEMBERED_VISITS) for _ in self._costs]
        self._collected: dict[int, float] = {}  # when each group's latest window came back

    def analyse(self, finished: FinishedBatch) -> WindowAnalysis:
        """Call it once for each window, in order."""
        batch, timings = finished.batch, finished.result.timings
        spans, first = batch.window.spans, batch.decode_rows
        size = WindowSize.of(spans, len(batch.window.outputs))
        prefill_rows: defaultdict[str, int] = defaultdict(int)
        for sequence, span in zip(batch.sequences[first:], spans[first:], strict=True):
            prefill_rows[sequence.submit.request] += span.rows
        group_free = min(self._collected.get(batch.group, 0.0), finished.result.submitted)
        self._collected[batch.group] = finished.collected
        analysis = WindowAnalysis(finished, group_free, [], [])
        for stage, timing in enumerate(timings):
            costs, cost_s = self._costs[stage], _cost_s(timing)
            usual_s = costs.judge(size, cost_s)
            mask_wait_s = finished.result.mask_wait_s if timing is timings[-1] else 0.0
            losses = _measured_losses(stage, timing, cost_s, mask_wait_s)
            if cost_s > SLOW_FACTOR * usual_s:
                losses[Cause.SLOW_STAGE, stage] = cost_s - usual_s
                cost_s = usual_s
            decode_s = cost_s
            if prefill_rows:
                decode_s = min(cost_s, _decode_cost_s(costs, batch, batch.decode_rows))
            if batch.fair_rows < batch.decode_rows:
                fair_s = min(decode_s, _decode_cost_s(costs, batch, batch.fair_rows))
                losses[Cause.UNEVEN_GROUPS, None] = decode_s - fair_s
            start = max(timing.rung, timing.free)
            visit = StageVisit(start, timing.finished, losses, cost_s - decode_s, prefill_rows)
            self._visits[stage].append(visit)
            analysis.visits.append(visit)
            analysis.usual_s.append(usual_s)
        if batch.draft_rows:
            analysis.drafting_s = sum(analysis.usual_s) * max(map(len, batch.drafts.values()))
        return analysis

    def note_transfer(self, result: WindowResult) -> None:
        """Of a window that moved stored pages. Those behind it lose all of its time."""
        for visits, t in zip(self._visits, result.timings, strict=True):
            losses: dict[Blame, float] = {(Cause.PAGE_STORE, None): t.finished - t.answered}
            visits.append(StageVisit(t.answered, t.finished, losses, 0.0, {}))

    def losses(self, analysis: WindowAnalysis, since: float, request: str | None) -> Tally:
        """What a sequence lost between `since` and the end of this window.

        `request` is None for a decoding sequence, to which every prefill row is a loss.
        """
        tally: Tally = defaultdict(float)
        batch, result, collected, *_ = analysis.finished
        timings = result.timings
        # The sequence had to wait for its group's previous window. A further wait is unexplained.
        if analysis.group_free - since > NEGLIGIBLE_S:
            self._charge_wait(tally, range(len(timings)), since, analysis.group_free, request)
        wait_s = result.submitted - max(since, analysis.group_free) - analysis.drafting_s
        if wait_s > NEGLIGIBLE_S:
            tally[Cause.UNEXPLAINED, None] += wait_s
        for stage, (timing, visit) in enumerate(zip(timings, analysis.visits, strict=True)):
            # A window planned ahead first waits for the sequence's own, which is charged already.
            queued = max(timing.rung, since) if batch.is_ahead else timing.rung
            if timing.free - queued > NEGLIGIBLE_S:
                stages = range(stage, stage + 1)
                shared_s = self._charge_wait(tally, stages, queued, timing.free, request)
                if request is None and (blame := self._why_groups_wait(analysis)):
                    tally[blame] += shared_s
            visit.charge(tally, request)
        _charge_links(tally, result)
        if (late_s := collected - result.returned) > NEGLIGIBLE_S:
            tally[Cause.LATE_DOORBELL, None] += late_s
        # A prompt's chunks overlap in the pipeline, and no second may be lost twice.
        return _scaled_down(tally, collected - since)

    def _why_groups_wait(self, analysis: WindowAnalysis) -> Blame | None:
        """With even stages and a stage for each group, no group would wait for another."""
        usual_s = analysis.usual_s
        if max(usual_s) * len(usual_s) > LOPSIDED * sum(usual_s):
            return Cause.SLOW_STAGE, usual_s.index(max(usual_s))
        return (Cause.UNEVEN_GROUPS, None) if self._groups > len(usual_s) else None

    def _charge_wait(
        self, tally: Tally, stages: range, start: float, end: float, request: str | None
    ) -> float:
        """Blames a wait behind other windows on their losses. Returns their useful time."""
        found: Tally = defaultdict(float)
        busy_s = 0.0
        for stage in stages:
            for visit in reversed(self._visits[stage]):
                if visit.end <= start:
                    break
                overlap_s = min(end, visit.end) - max(start, visit.start)
                if overlap_s > 0:
                    busy_s += overlap_s
                    visit.charge(found, request)
        busy_s = min(busy_s, end - start)
        for blame, lost_s in _scaled_down(found, busy_s).items():
            tally[blame] += lost_s
        return max(0.0, busy_s - sum(found.values()))


def _charge_links(tally: Tally, result: WindowResult) -> None:
    for link in result.links:
        if link.arrived - link.sent > NEGLIGIBLE_S:
            tally[Cause.SLOW_LINK, link.stage] += link.arrived - link.sent
        # The event loop that sends a window on is woken by a doorbell too.
        sender = link.stage - 1
        if sender >= 0 and (late_s := link.sent - result.timings[sender].finished) > NEGLIGIBLE_S:
            tally[Cause.LATE_DOORBELL, sender] += late_s


def _cost_s(timing: StageTiming) -> float:
    """Processor time, so that a starved stage does not raise the usual cost."""
    return max(min(timing.cpu, timing.finished - timing.received), 1e-6)


def _measured_losses(
    stage: int, timing: StageTiming, cost_s: float, mask_wait_s: float
) -> dict[Blame, float]:
    idle_s = timing.finished - timing.received - cost_s
    loading_s = min(idle_s, sum(fetch.finished - fetch.rung for fetch in timing.fetches))
    masks_s = min(idle_s - loading_s, mask_wait_s)
    measured = {
        Cause.LATE_DOORBELL: timing.answered - max(timing.rung, timing.free),
        Cause.HANDOFF: timing.received - timing.answered,
        Cause.EXPERT_MISSES: loading_s,
        Cause.GRAMMAR: masks_s,
        Cause.STARVED_CPU: idle_s - loading_s - masks_s,
    }
    return {
        (cause, None if cause is Cause.GRAMMAR else stage): lost_s
        for cause, lost_s in measured.items()
        if lost_s > NEGLIGIBLE_S
    }


def _decode_cost_s(costs: CostModel, batch: Batch, sequences: int) -> float:
    """What the window would have cost with only so many of its decoding sequences."""
    if sequences == 0:
        return 0.0
    spans = batch.window.spans[:sequences]
    return costs.usual_s(WindowSize.of(spans, sum(span.rows for span in spans)))


def _scaled_down(tally: Tally, most_s: float) -> Tally:
    total_s = sum(tally.values())
    if total_s <= most_s or total_s == 0:
        return tally
    return defaultdict(float, {blame: s * max(most_s, 0) / total_s for blame, s in tally.items()})

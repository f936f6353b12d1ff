"""Names the causes of a window's lost time, from its recorded times and its shape alone."""

from collections import defaultdict, deque
from dataclasses import dataclass

from bellpull.engine.executor.local import Outcome, Passage
from bellpull.engine.observability.costs import SLOW_FACTOR, CostModel, Load
from bellpull.engine.sequence import Plan
from bellpull.telemetry.stalls import Blame, Cause

# A wake-up, a hand-off or a turn of the scheduler that is quicker than this is in order.
PROMPT_ENOUGH_S = 0.001
# A stage that takes this many times the average holds the others up.
LOPSIDED = 1.25
REMEMBERED_VISITS = 64

Tally = defaultdict[Blame, float]


@dataclass
class Visit:
    """A stretch of one stage's time, and how much of it was lost to what."""

    start: float
    end: float
    losses: dict[Blame, float]
    prompt_s: float  # spent on prompt rows, which is a loss only to other requests
    prompt_rows: dict[str, int]  # by request

    def charge(self, tally: Tally, request: str | None, share: float = 1.0) -> None:
        for blame, lost_s in self.losses.items():
            tally[blame] += lost_s * share
        if self.prompt_s:
            own = self.prompt_rows.get(request or "", 0) / sum(self.prompt_rows.values())
            if own < 1:
                tally[Cause.PROMPT, None] += self.prompt_s * (1 - own) * share


@dataclass
class Verdict:
    outcome: Outcome
    group_free: float
    visits: list[Visit]
    usual_s: list[float]  # by stage
    drafting_s: float = 0.0  # how long its drafts may have taken without being a loss


class Analyst:
    def __init__(self, stages: int, groups: int) -> None:
        self._groups = groups
        self._costs = [CostModel() for _ in range(stages)]
        self._history = [deque[Visit](maxlen=REMEMBERED_VISITS) for _ in range(stages)]
        self._collected: dict[int, float] = {}  # by group

    def learn_warm_up(self, rows: int, passages: list[Passage]) -> None:
        for costs, passage in zip(self._costs, passages, strict=True):
            costs.learn_warm_up(rows, _cost_s(passage))

    def examine(self, outcome: Outcome) -> Verdict:
        """Call it once for each window, in order."""
        plan = outcome.plan
        load = Load.of(plan.spans, len(plan.draws))
        prompt_rows: defaultdict[str, int] = defaultdict(int)
        for span in plan.spans[plan.decode_rows :]:
            prompt_rows[span.sequence.request] += span.rows
        group_free = min(self._collected.get(plan.group, 0.0), outcome.passages[0].rung)
        self._collected[plan.group] = outcome.collected
        verdict = Verdict(outcome, group_free, [], [])
        for stage, passage in enumerate(outcome.passages):
            costs = self._costs[stage]
            cost_s = _cost_s(passage)
            usual_s = costs.judge(load, cost_s)
            mask_wait_s = outcome.mask_wait_s if passage is outcome.passages[-1] else 0.0
            losses = _measured_losses(stage, passage, cost_s, mask_wait_s)
            if cost_s > SLOW_FACTOR * usual_s:
                losses[Cause.SLOW_STAGE, stage] = cost_s - usual_s
                cost_s = usual_s
            decode_s = cost_s
            if prompt_rows:
                decode_s = min(cost_s, _decode_cost(costs, plan, plan.decode_rows))
            if plan.fair_rows < plan.decode_rows:
                fair_s = min(decode_s, _decode_cost(costs, plan, plan.fair_rows))
                losses[Cause.UNEVEN_GROUPS, None] = decode_s - fair_s
            start = max(passage.rung, passage.free)
            visit = Visit(start, passage.finished, losses, cost_s - decode_s, prompt_rows)
            self._history[stage].append(visit)
            verdict.visits.append(visit)
            verdict.usual_s.append(usual_s)
        if plan.draft_rows:
            verdict.drafting_s = sum(verdict.usual_s) * max(len(s.drafts) for s in plan.spans)
        return verdict

    def losses(self, verdict: Verdict, since: float, request: str | None) -> dict[Blame, float]:
        """What a sequence lost between `since` and the end of this window.

        `request` is None for a decoding sequence, to which every prompt is a loss.
        """
        tally: Tally = defaultdict(float)
        passages = verdict.outcome.passages
        # Until its group's last window came back, it had a reason to wait. After that it had none.
        if verdict.group_free - since > PROMPT_ENOUGH_S:
            self._charge_wait(tally, range(len(passages)), since, verdict.group_free, request)
        wait_s = passages[0].rung - max(since, verdict.group_free) - verdict.drafting_s
        if wait_s > PROMPT_ENOUGH_S:
            tally[Cause.UNEXPLAINED, None] += wait_s
        for stage, (passage, visit) in enumerate(zip(passages, verdict.visits, strict=True)):
            if passage.free - passage.rung > PROMPT_ENOUGH_S:
                stages = range(stage, stage + 1)
                shared_s = self._charge_wait(tally, stages, passage.rung, passage.free, request)
                if request is None and (blame := self._why_groups_wait(verdict)):
                    tally[blame] += shared_s
            visit.charge(tally, request)
        if (late_s := verdict.outcome.collected - passages[-1].finished) > PROMPT_ENOUGH_S:
            tally[Cause.LATE_DOORBELL, None] += late_s
        # A prompt's chunks overlap in the pipeline, and no second may be lost twice.
        return _scaled_down(tally, verdict.outcome.collected - since)

    def _why_groups_wait(self, verdict: Verdict) -> Blame | None:
        """With even stages and a stage for each group, no group would wait for another."""
        usual_s = verdict.usual_s
        if max(usual_s) * len(usual_s) > LOPSIDED * sum(usual_s):
            return Cause.SLOW_STAGE, usual_s.index(max(usual_s))
        return (Cause.UNEVEN_GROUPS, None) if self._groups > len(usual_s) else None

    def _charge_wait(
        self, tally: Tally, stages: range, start: float, end: float, request: str | None
    ) -> float:
        """Waiting behind a window that lost time has that window's causes. Returns the rest."""
        found: Tally = defaultdict(float)
        busy_s = 0.0
        for stage in stages:
            for visit in reversed(self._history[stage]):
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


def _cost_s(passage: Passage) -> float:
    """Processor time, so that a starved stage does not teach a wrong standard."""
    return max(min(passage.cpu, passage.finished - passage.received), 1e-6)


def _measured_losses(
    stage: int, passage: Passage, cost_s: float, mask_wait_s: float
) -> dict[Blame, float]:
    idle_s = passage.finished - passage.received - cost_s
    loading_s = min(idle_s, sum(fetch.finished - fetch.rung for fetch in passage.fetches))
    masks_s = min(idle_s - loading_s, mask_wait_s)
    measured = {
        Cause.LATE_DOORBELL: passage.answered - max(passage.rung, passage.free),
        Cause.HANDOFF: passage.received - passage.answered,
        Cause.EXPERT_MISSES: loading_s,
        Cause.GRAMMAR: masks_s,
        Cause.STARVED_CPU: idle_s - loading_s - masks_s,
    }
    return {
        (cause, None if cause is Cause.GRAMMAR else stage): lost_s
        for cause, lost_s in measured.items()
        if lost_s > PROMPT_ENOUGH_S
    }


def _decode_cost(costs: CostModel, plan: Plan, rows: int) -> float:
    """What the window would have cost with only its first `rows` decoding sequences."""
    if rows == 0:
        return 0.0
    spans = plan.spans[:rows]
    return costs.usual_s(Load.of(spans, sum(span.rows for span in spans)))


def _scaled_down(tally: Tally, most_s: float) -> dict[Blame, float]:
    total_s = sum(tally.values())
    if total_s <= most_s or total_s == 0:
        return tally
    return {blame: lost_s * max(most_s, 0) / total_s for blame, lost_s in tally.items()}

"""An engine's Prometheus metrics. Only the event loop touches them, between windows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from bellpull.engine.executor.local import Outcome
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.engine.sequence import Plan
from bellpull.telemetry.metrics import SECONDS, families
from bellpull_schemas.messages import Lookups, MetricFamily
from bellpull_schemas.pages import PAGE_TOKENS

ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512)
WAKE_SECONDS = (1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, *SECONDS[:10])
BUSY_SHARE_S = 1.0


def accepted_drafts(plan: Plan) -> int:
    return sum(bool(draw.drafts) for draw, _ in plan.kept) if plan.draft_rows else 0


class EngineMetrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._registry = registry = CollectorRegistry()
        stages = range(scheduler.config.stages)

        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"bellpull_{name}", text, labels, registry=registry, buckets=buckets)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"bellpull_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"bellpull_{name}", text, labels, registry=registry)

        self.token_gap = histogram("token_gap_seconds", "Between a sequence's tokens.", SECONDS)
        self.prefix_hits = counter("prefix_hit_tokens", "Prompt tokens found in the cache.")
        self.generated = counter("generated_tokens", "Tokens drawn.")
        self._prompt_rows = counter("prompt_tokens", "Prompt tokens computed, or computed again.")
        self._drafted = counter("drafted_tokens", "Tokens that were guessed ahead.")
        self._accepted = counter("accepted_tokens", "Guessed tokens that were right.")
        self._rows = histogram("window_rows", "Rows in a window.", ROWS)
        doorbell = histogram(
            "doorbell_seconds", "Wake-up time of an idle thread.", WAKE_SECONDS, "to"
        )
        self._doorbells = [doorbell.labels(f"stage {stage}") for stage in stages]
        self._last_doorbell = doorbell.labels("scheduler")
        busy = counter("stage_busy_seconds", "Time that a stage spent on windows.", "stage")
        self._busy = [busy.labels(stage) for stage in stages]
        share = gauge("stage_busy_ratio", "A stage's busy share of the last second.", "stage")
        self._share = [share.labels(stage) for stage in stages]
        self._recent_busy_s = [0.0 for _ in stages]
        self._recent_since: float | None = None

        pool = scheduler.memory.pool
        kv = gauge("kv_tokens", "The KV pool, by what its pages are doing.", "state")
        kv.labels("used").set_function(lambda: pool.held * PAGE_TOKENS)
        kv.labels("cached").set_function(lambda: pool.idle * PAGE_TOKENS)
        kv.labels("free").set_function(lambda: (pool.available - pool.idle) * PAGE_TOKENS)
        gauge("slots_busy", "Slots with a sequence.").set_function(lambda: len(scheduler.sequences))

    def window(self, outcome: Outcome) -> None:
        plan = outcome.plan
        self._rows.observe(plan.rows)
        if plan.prompt_rows:
            self._prompt_rows.inc(plan.prompt_rows)
        if plan.draft_rows:
            self._drafted.inc(plan.draft_rows)
            self._accepted.inc(accepted_drafts(plan))
        for stage, passage in enumerate(outcome.passages):
            self._doorbells[stage].observe(passage.answered - max(passage.rung, passage.free))
            self._busy[stage].inc(passage.finished - passage.answered)
            self._recent_busy_s[stage] += passage.finished - passage.answered
        self._last_doorbell.observe(outcome.collected - outcome.passages[-1].finished)

    def tick(self, now: float) -> None:
        if self._recent_since is None:
            self._recent_since = now
        elif (elapsed_s := now - self._recent_since) >= BUSY_SHARE_S:
            for stage, share in enumerate(self._share):
                share.set(min(1.0, self._recent_busy_s[stage] / elapsed_s))
                self._recent_busy_s[stage] = 0.0
            self._recent_since = now

    def snapshot(self, labels: dict[str, str], lookups: Lookups | None) -> list[MetricFamily]:
        totals = {
            "preemptions": (
                "Sequences that gave up their pages.",
                self._scheduler.memory.preemptions,
            ),
            "regroups": ("Sequences moved to a quieter group.", self._scheduler.regroups),
        }
        if lookups:
            totals["moe_cache_hits"] = ("Lookups of an expert that was held.", lookups.hits)
            totals["moe_cache_misses"] = ("Lookups of one that had to be loaded.", lookups.misses)
            totals["moe_cache_uploaded_bytes"] = ("Experts loaded.", lookups.loaded_bytes)
        return families(self._registry, labels) + [
            MetricFamily(
                f"bellpull_{name}", "counter", text, [(f"bellpull_{name}_total", labels, n)]
            )
            for name, (text, n) in totals.items()
        ]

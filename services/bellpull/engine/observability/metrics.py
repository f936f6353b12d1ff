"""An engine's Prometheus metrics. Only the event loop touches them, between windows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from bellpull.engine.scheduler.batch import FinishedBatch
from bellpull.engine.scheduler.scheduler import Scheduler
from bellpull.telemetry.metrics import SECONDS, families
from bellpull_schemas.messages import Lookups
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.reports import MetricFamily

ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512)
WAKE_SECONDS = (1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, *SECONDS[:10])
BUSY_SHARE_S = 1.0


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
        self.generated = counter("generated_tokens", "Tokens sampled.")
        self.vectors = counter("pooled_texts", "Texts embedded, or pairs scored.")
        self.adapted = counter("adapter_sequences", "Sequences begun with an adapter.", "adapter")
        self.store_hits = counter("store_hit_tokens", "Prompt tokens read from the store.")
        self.store_writes = counter("store_written_bytes", "Pages and states written to the store.")
        self._prefill_rows = counter("prompt_tokens", "Prompt tokens computed, or computed again.")
        self._drafted = counter("drafted_tokens", "Tokens that were guessed ahead.")
        self._accepted = counter("accepted_tokens", "Guessed tokens that were right.")
        self._rows = histogram("window_rows", "Rows in a window.", ROWS)
        doorbell = histogram(
            "doorbell_seconds", "Wake-up time of an idle thread.", WAKE_SECONDS, "to"
        )
        self._doorbells = [doorbell.labels(f"stage {stage}") for stage in stages]
        self._last_doorbell = doorbell.labels("scheduler")
        self._links = histogram(
            "link_seconds", "A window's way to another process.", WAKE_SECONDS, "to"
        )
        busy = counter("stage_busy_seconds", "Time that a stage spent on windows.", "stage")
        self._busy = [busy.labels(stage) for stage in stages]
        share = gauge("stage_busy_ratio", "A stage's busy share of the last second.", "stage")
        self._share = [share.labels(stage) for stage in stages]
        self._recent_busy_s = [0.0 for _ in stages]
        self._recent_since = float("-inf")

        pool = scheduler.kv_cache.pool
        kv = gauge("kv_tokens", "The KV pool, by what its pages are doing.", "state")
        kv.labels("used").set_function(lambda: pool.held * PAGE_TOKENS)
        kv.labels("cached").set_function(lambda: pool.idle * PAGE_TOKENS)
        kv.labels("free").set_function(lambda: (pool.available - pool.idle) * PAGE_TOKENS)
        gauge("slots_busy", "Slots with a sequence.").set_function(lambda: len(scheduler.sequences))

    def observe(self, finished: FinishedBatch) -> None:
        batch, timings = finished.batch, finished.result.timings
        self._rows.observe(batch.rows)
        self._prefill_rows.inc(batch.prefill_rows)
        if batch.draft_rows:
            self._drafted.inc(batch.draft_rows)
            self._accepted.inc(len(finished.accepted))
        for stage, timing in enumerate(timings):
            self._doorbells[stage].observe(timing.answered - max(timing.rung, timing.free))
            self._busy[stage].inc(timing.finished - timing.answered)
            self._recent_busy_s[stage] += timing.finished - timing.answered
        self._last_doorbell.observe(finished.collected - finished.result.returned)
        for link in finished.result.links:
            to = f"stage {link.stage}" if link.stage < len(timings) else "scheduler"
            self._links.labels(to).observe(link.arrived - link.sent)

    def tick(self, now: float) -> None:
        if (elapsed_s := now - self._recent_since) >= BUSY_SHARE_S:
            for stage, share in enumerate(self._share):
                share.set(min(1.0, self._recent_busy_s[stage] / elapsed_s))
                self._recent_busy_s[stage] = 0.0
            self._recent_since = now

    def snapshot(self, labels: dict[str, str], lookups: Lookups | None) -> list[MetricFamily]:
        found, scheduler = families(self._registry, labels), self._scheduler

        def add(name: str, text: str, total: int) -> None:
            samples = [(f"bellpull_{name}_total", labels, float(total))]
            found.append(MetricFamily(f"bellpull_{name}", "counter", text, samples))

        add("preemptions", "Sequences that gave up their pages.", scheduler.kv_cache.preemptions)
        add("regroups", "Sequences moved to a quieter group.", scheduler.slots.regroups)
        if lookups:
            add("moe_cache_hits", "Lookups of an expert that was held.", lookups.hits)
            add("moe_cache_misses", "Lookups of one that had to be loaded.", lookups.misses)
            add("moe_cache_uploaded_bytes", "Experts loaded.", lookups.loaded_bytes)
        return found

"""A gateway's Prometheus metrics: its own, and those that llama-server's dashboards look for."""

from collections.abc import Collection, Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from bellpull.gateway.observability.totals import Totals
from bellpull.telemetry.metrics import SECONDS
from bellpull_schemas.hosts import HostStatus
from bellpull_schemas.reports import MetricFamily, Report

LOAD_SECONDS = (0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        seconds = partial(Histogram, registry=own, buckets=SECONDS)
        counter = partial(Counter, registry=own)
        self.queue = seconds("bellpull_queue_seconds", "From submission to a slot.")
        self.first_token = seconds(
            "bellpull_first_token_seconds", "From a request's arrival to its first token."
        )
        self.model_wait = Histogram(
            "bellpull_model_wait_seconds",
            "A request's wait for its model to load.",
            registry=own,
            buckets=LOAD_SECONDS,
        )
        self.requests = counter("bellpull_requests", "Requests by outcome.", ["status"])
        self.recoveries = counter("bellpull_recoveries", "Sequences resubmitted.")
        self.yields = counter("bellpull_yields", "Times that a sequence gave its slot up.")
        self.sequences = Gauge("bellpull_sequences", "Sequences in progress.", registry=own)

        # These get no labels, since scripts for llama-server expect none.
        self.llama_registry = CollectorRegistry()
        counter = partial(Counter, registry=self.llama_registry)
        gauge = partial(Gauge, registry=self.llama_registry)
        self._prompt_tokens = counter("llamacpp:prompt_tokens", "Prompt tokens computed.")
        self._prompt_s = counter("llamacpp:prompt_seconds", "Requests' time on their prompts.")
        self._tokens = counter("llamacpp:tokens_predicted", "Tokens generated.")
        self._predicted_s = counter(
            "llamacpp:tokens_predicted_seconds", "Requests' time on their replies."
        )
        self._prompt_speed = gauge(
            "llamacpp:prompt_tokens_seconds", "The last prompt's tokens per second."
        )
        self._speed = gauge(
            "llamacpp:predicted_tokens_seconds", "The last reply's tokens per second."
        )
        self.processing = gauge("llamacpp:requests_processing", "Sequences that have a slot.")
        self.deferred = gauge("llamacpp:requests_deferred", "Sequences that wait for a slot.")

    def add_reply(self, totals: Totals) -> None:
        self._tokens.inc(totals.tokens)
        self._predicted_s.inc(totals.predicted_ms / 1e3)
        if totals.prompt_ms:
            self._prompt_tokens.inc(totals.prompt_tokens - totals.cached_tokens)
            self._prompt_s.inc(totals.prompt_ms / 1e3)
            self._prompt_speed.set(totals.prompt_per_second)
        if totals.predicted_ms:
            self._speed.set(totals.predicted_per_second)


def host_families(hosts: Collection[HostStatus]) -> Iterator[MetricFamily]:
    offers = [({"host": h.host, "model": o.name}, o) for h in hosts for o in h.offers]
    memory = [("bellpull_model_bytes", labels, float(o.memory_bytes)) for labels, o in offers]
    text = "A model's weights and KV pool; 0 while it is not loaded."
    yield MetricFamily("bellpull_model_bytes", "gauge", text, memory)
    for count in ("loads", "unloads"):
        name = f"bellpull_model_{count}"
        samples = [(f"{name}_total", labels, float(getattr(o, count))) for labels, o in offers]
        yield MetricFamily(name, "counter", f"A model's {count}.", samples)


def llama_families(report: Report) -> Iterator[MetricFamily]:
    """An engine's metrics under llama-server's names, with the engine's labels."""
    for family in report.metrics:
        if family.name.startswith("bellpull_moe_cache_") and family.type == "counter":
            name = family.name.replace("bellpull_", "llamacpp:")
            text, suffix = family.help, "_total"
        elif family.name == "bellpull_window_rows":
            name, text, suffix = "llamacpp:n_decode", "Windows computed.", "_count"
        else:
            continue
        found = [(f"{name}_total", s[1], s[2]) for s in family.samples if s[0].endswith(suffix)]
        yield MetricFamily(name, "counter", text, found)

"""The metrics that dashboards made for llama-server look for."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge

from bellpull.gateway.failover import Dispatcher
from bellpull.gateway.observability.totals import Totals
from bellpull_schemas.messages import MetricFamily, Report

_MOE = "bellpull_moe_cache_"


class LlamaMetrics:
    """Of this gateway's requests, and without labels, as scripts expect them."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str) -> Counter:
            return Counter(f"llamacpp:{name}", text, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"llamacpp:{name}", text, registry=registry)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens computed.")
        self._prompt_s = counter("prompt_seconds", "Requests' time on their prompts.")
        self._tokens = counter("tokens_predicted", "Tokens generated.")
        self._predicted_s = counter("tokens_predicted_seconds", "Requests' time on their replies.")
        self._prompt_speed = gauge("prompt_tokens_seconds", "The last prompt's tokens per second.")
        self._speed = gauge("predicted_tokens_seconds", "The last reply's tokens per second.")
        processing = gauge("requests_processing", "Sequences that have a slot.")
        processing.set_function(lambda: dispatcher.count(is_placed=True))
        deferred = gauge("requests_deferred", "Sequences that wait for a slot.")
        deferred.set_function(lambda: dispatcher.count(is_placed=False))

    def add(self, totals: Totals) -> None:
        self._tokens.inc(totals.tokens)
        self._predicted_s.inc(totals.predicted_ms / 1e3)
        if totals.prompt_ms:
            self._prompt_tokens.inc(totals.prompt_tokens - totals.cached_tokens)
            self._prompt_s.inc(totals.prompt_ms / 1e3)
            self._prompt_speed.set(totals.prompt_per_second)
        if totals.predicted_ms:
            self._speed.set(totals.predicted_per_second)


def renamed(report: Report) -> Iterator[MetricFamily]:
    """What only an engine can count, with its labels."""
    for family in report.metrics:
        if family.name.startswith(_MOE) and family.type == "counter":
            name, text, sample = (
                family.name.replace("bellpull_", "llamacpp:"),
                family.help,
                "_total",
            )
        elif family.name == "bellpull_window_rows":
            name, text, sample = "llamacpp:n_decode", "Windows computed.", "_count"
        else:
            continue
        found = [(f"{name}_total", s[1], s[2]) for s in family.samples if s[0].endswith(sample)]
        yield MetricFamily(name, "counter", text, found)

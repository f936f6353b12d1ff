"""A gateway's own Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from bellpull.telemetry.metrics import SECONDS


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.queue = Histogram(
            "bellpull_queue_seconds",
            "From submission to a slot.",
            registry=registry,
            buckets=SECONDS,
        )
        self.first_token = Histogram(
            "bellpull_first_token_seconds",
            "From a request's arrival to its first token.",
            registry=registry,
            buckets=SECONDS,
        )
        self.requests = Counter(
            "bellpull_requests", "Requests by outcome.", ["status"], registry=registry
        )
        self.recoveries = Counter(
            "bellpull_recoveries", "Sequences resubmitted.", registry=registry
        )
        self.yields = Counter(
            "bellpull_yields", "Times that a sequence gave its slot up.", registry=registry
        )
        self.sequences = Gauge("bellpull_sequences", "Sequences in progress.", registry=registry)

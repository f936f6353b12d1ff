"""Prometheus metrics as bus messages, so that any gateway can show every engine's metrics."""

from collections.abc import Iterable
from typing import Any, cast

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from bellpull_schemas.reports import MetricFamily

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


def families(registry: CollectorRegistry, labels: dict[str, str]) -> list[MetricFamily]:
    return [
        MetricFamily(
            metric.name,
            cast(Any, metric.type),
            metric.documentation,
            [
                (sample.name, labels | sample.labels, sample.value)
                for sample in metric.samples
                if not sample.name.endswith("_created")
            ],
        )
        for metric in registry.collect()
    ]


class _Merged(Collector):
    def __init__(self, parts: Iterable[MetricFamily]) -> None:
        self._metrics: dict[str, Metric] = {}
        for part in parts:
            metric = self._metrics.setdefault(part.name, Metric(part.name, part.help, part.type))
            for sample in part.samples:
                metric.add_sample(*sample)

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()


def exposition(parts: Iterable[MetricFamily]) -> bytes:
    return generate_latest(_Merged(parts))

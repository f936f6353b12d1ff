"""OpenTelemetry, set up from the standard OTEL_* variables."""

import hashlib
import os
import threading
from collections.abc import Sequence
from importlib.metadata import entry_points
from itertools import groupby
from typing import Literal

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

from bellpull.errors import SetupError

# How long an exit waits for a collector that does not answer.
FLUSH_S = 2.0

_propagator = TraceContextTextMapPropagator()


def exporter_names() -> list[str]:
    """Nothing is exported until a variable says where to."""
    env = os.environ
    has_endpoint = env.get("OTEL_EXPORTER_OTLP_ENDPOINT") or env.get(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    )
    protocol = env.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or env.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    aliases = {
        "otlp": "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http",
        "zipkin": "zipkin_json",
    }
    wanted = env.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    names = [name.strip().lower() for name in wanted.split(",")]
    return [aliases.get(name, name) for name in names if name != "none"]


def _exporter(name: str) -> SpanExporter:
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise SetupError(
        f"the trace exporter {name!r} is not installed; install its package "
        f"(opentelemetry-exporter-{name.replace('_', '-')}) or change OTEL_TRACES_EXPORTER"
    )


def service_name(service: str) -> str:
    name = str(Resource.create().attributes[SERVICE_NAME])
    return f"bellpull-{service}" if name.startswith("unknown_service") else name


class _ByService(SpanExporter):
    """Zipkin's exporter gives a whole batch the service name of its first span."""

    def __init__(self, exporter: SpanExporter, own_name: str) -> None:
        self._exporter = exporter
        self._own_name = own_name

    def _order(self, span: ReadableSpan) -> tuple[bool, str]:
        """Others' spans hang from this service's, which go first in case it dies in between."""
        name = str(span.resource.attributes[SERVICE_NAME])
        return name != self._own_name, name

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        for _, batch in groupby(sorted(spans, key=self._order), self._order):
            if self._exporter.export(list(batch)) is SpanExportResult.FAILURE:
                return SpanExportResult.FAILURE
        return SpanExportResult.SUCCESS

    def shutdown(self) -> None:
        self._exporter.shutdown()


class _Ids(RandomIdGenerator):
    """Random, except while a span is made that others already name as their parent."""

    given: trace.SpanContext | None = None

    def generate_span_id(self) -> int:
        return self.given.span_id if self.given else super().generate_span_id()

    def generate_trace_id(self) -> int:
        return self.given.trace_id if self.given else super().generate_trace_id()


class Tracing:
    """One service's tracer. Spans are exported from a bounded queue, on a thread of their own."""

    def __init__(self, service: str) -> None:
        self.name = service_name(service)
        exporters = [_ByService(_exporter(name), self.name) for name in exporter_names()]
        self.exports = bool(exporters)
        self._processors: list[SpanProcessor] = [
            BatchSpanProcessor(exporter) for exporter in exporters
        ]
        self._ids = _Ids()
        self._tracers: dict[tuple[str, bool], trace.Tracer] = {}
        self.tracer = self.tracer_of(self.name)

    def tracer_of(self, service: str, is_forced: bool = False) -> trace.Tracer:
        """A forced span is exported whether or not its request was sampled."""
        if (service, is_forced) not in self._tracers:
            provider = TracerProvider(
                ALWAYS_ON if is_forced else None,
                Resource.create({SERVICE_NAME: service}),
                shutdown_on_exit=False,
                id_generator=self._ids,
            )
            for processor in self._processors:
                provider.add_span_processor(processor)
            self._tracers[service, is_forced] = provider.get_tracer("bellpull")
        return self._tracers[service, is_forced]

    def start_under(self, headers: object, name: str, attributes: Attributes) -> trace.Span:
        if not self.exports:
            return trace.INVALID_SPAN
        return self.tracer.start_span(name, context_from(headers), attributes=attributes)

    def start_as(
        self,
        own: Context,
        name: str,
        parent: Context,
        started: float,
        service: str = "",
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> trace.Span:
        """A forced span with the ids that `own` has. `started` is in seconds since 1970."""
        tracer = self.tracer_of(service or self.name, is_forced=True)
        self._ids.given = trace.get_current_span(own).get_span_context()
        try:
            return tracer.start_span(name, parent, kind, start_time=int(started * 1e9))
        finally:
            self._ids.given = None

    def close(self) -> None:
        def flush() -> None:
            for processor in self._processors:
                processor.shutdown()

        flushing = threading.Thread(target=flush, daemon=True)
        flushing.start()
        flushing.join(FLUSH_S)


def inside_attempt(
    request: Context, attempt: int, span: Literal["prefill", "decode", "recovery"]
) -> Context:
    """A gateway writes an attempt's spans when it ends, since its engine may not live to do so.

    Their ids follow from the request's, so the engine can hang its windows from them meanwhile.
    """
    parent = trace.get_current_span(request).get_span_context()
    digest = hashlib.blake2b(f"{parent.span_id} {attempt} {span}".encode(), digest_size=8).digest()
    ids = (parent.trace_id, int.from_bytes(digest), False, parent.trace_flags, parent.trace_state)
    return inside(trace.NonRecordingSpan(trace.SpanContext(*ids)))


def is_sampled(context: Context) -> bool:
    return trace.get_current_span(context).get_span_context().trace_flags.sampled


def context_from(headers: object) -> Context:
    return _propagator.extract(headers, Context())


def inside(span: trace.Span) -> Context:
    return trace.set_span_in_context(span, Context())


def headers_for(context: Context) -> dict[str, str]:
    headers: dict[str, str] = {}
    _propagator.inject(headers, context)
    return headers


def trace_id(context: Context) -> str:
    return trace.format_trace_id(trace.get_current_span(context).get_span_context().trace_id)

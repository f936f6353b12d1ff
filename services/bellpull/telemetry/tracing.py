"""OpenTelemetry, set up from the standard OTEL_* variables."""

import os
import threading
import time
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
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


class Tracing:
    """One service's tracer. Spans are exported from a bounded queue, on a thread of their own."""

    def __init__(self, service: str, given_name: str | None = None) -> None:
        self.name = given_name or service_name(service)
        self._others: dict[str, Tracing] = {}
        resource = Resource.create({SERVICE_NAME: self.name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # A stall is always worth its spans, whether or not its request was sampled.
        always = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        names = exporter_names()
        for name in names:
            processor = BatchSpanProcessor(_exporter(name))
            self._provider.add_span_processor(processor)
            always.add_span_processor(processor)
        self.stall_tracer = always.get_tracer("bellpull")
        self.exports = bool(names)
        self.tracer = self._provider.get_tracer("bellpull")
        # For spans whose ids no other service needs, so that they cost nothing unless exported.
        self.inner_tracer = self.tracer if names else trace.NoOpTracer()

    def start_under(self, headers: object, name: str, attributes: Attributes) -> trace.Span:
        if not self.exports:
            return trace.INVALID_SPAN
        return self.tracer.start_span(name, context_from(headers), attributes=attributes)

    def on_behalf_of(self, name: str) -> "Tracing":
        """For spans of another service. Zipkin's exporter takes only one name for each queue."""
        if name not in self._others:
            self._others[name] = Tracing("", name)
        return self._others[name]

    def close(self) -> None:
        providers = [each._provider for each in (self, *self._others.values())]
        flushes = [threading.Thread(target=p.shutdown, daemon=True) for p in providers]
        deadline = time.monotonic() + FLUSH_S
        for flush in flushes:
            flush.start()
        for flush in flushes:
            flush.join(max(0.0, deadline - time.monotonic()))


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

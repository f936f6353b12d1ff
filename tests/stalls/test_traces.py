"""Traces, as a real Jaeger and an OTLP collector receive them."""

import secrets
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from testing import faults
from testing.api import Api, C, H, user
from testing.jaeger import Jaeger, tags
from testing.processes import wait_for

QUICK = {"OTEL_BSP_SCHEDULE_DELAY": "100"}


def test_jaeger_has_a_requests_whole_trace(processes, smol_gguf):
    jaeger = Jaeger(processes)
    api = Api(processes.stack("nats", ("-m", smol_gguf, "--layer-split", 15), env=jaeger.env))
    trace_id, caller = secrets.token_hex(16), secrets.token_hex(8)
    body = {"messages": user("What is the capital of France?"), "temperature": 0}
    response = api.http.post(H, json=body, headers={"traceparent": f"00-{trace_id}-{caller}-01"})
    assert response.headers["x-trace-id"] == trace_id
    trace = jaeger.trace(trace_id, f"POST {H}", "placement", "decode")

    spans = {span["spanID"]: span for span in trace["spans"]}
    names = {caller: "caller"} | {key: span["operationName"] for key, span in spans.items()}
    services = {key: process["serviceName"] for key, process in trace["processes"].items()}
    tree = {
        (services[s["processID"]], names[s["references"][0]["spanID"]], s["operationName"])
        for s in spans.values()
    }
    assert tree == {
        ("bellpull-gateway", "caller", f"POST {H}"),
        *(("bellpull-allocator", f"POST {H}", name) for name in ("queue", "placement")),
        *(("bellpull-engine", f"POST {H}", name) for name in ("prefill", "decode")),
        *(("bellpull-engine", parent, "window") for parent in ("prefill", "decode")),
        *(("bellpull-engine", "window", name) for name in ("doorbell", "stage", "handoff")),
    }
    window = min(
        (s for s in spans.values() if s["operationName"] == "window"), key=lambda s: s["startTime"]
    )
    assert int(tags(window)["bellpull.window.rows"]) == response.json()["usage"]["prompt_tokens"]
    inner = [s for s in spans.values() if s["references"][0]["spanID"] == window["spanID"]]
    inner.sort(key=lambda s: (s["startTime"], s["duration"]))
    order = ["doorbell", "stage", "doorbell", "handoff", "stage", "doorbell"]
    assert [span["operationName"] for span in inner] == order
    assert not any(word in str(trace) for word in ("France", "Paris"))


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            for resource in export.resource_spans if self.path == "/v1/traces" else []:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.env = {
            **QUICK,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        server.named = lambda trace_id, name: [
            {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
            for span in list(spans)
            if span.trace_id.hex() == trace_id and span.name == name
        ]
        yield server
        server.shutdown()


def test_otlp_shows_a_shared_window_under_each_request(processes, collector):
    api = Api(processes.paced("--window-ms", 20, env=collector.env).ready())
    chat = api.stream(C, prompt="w1", max_tokens=100).wait_for_events(10)
    long = api.post(C, prompt=[2] * 64, max_tokens=1).headers["x-trace-id"]
    chat.finish()
    wait_for(lambda: collector.named(chat.trace_id, "decode"), "the export")
    (shared,) = collector.named(long, "window")
    windows = collector.named(chat.trace_id, "window")
    (same,) = [w for w in windows if w["bellpull.window.id"] == shared["bellpull.window.id"]]
    assert (same["bellpull.window.rows"], same["bellpull.stall.cause"]) == (65, "another_prompt")
    assert sum("bellpull.stall.cause" not in window for window in windows) <= 3
    (root,) = wait_for(lambda: collector.named(chat.trace_id, f"POST {C}"), "the export")
    assert (root["gen_ai.request.model"], root["gen_ai.usage.output_tokens"]) == ("paced", 100)


def test_an_unsampled_request_exports_its_slow_windows_and_no_others(processes, collector):
    server = processes.paced(
        "--window-ms", 20, env={**collector.env, "OTEL_TRACES_SAMPLER": "always_off"}
    )
    trace_id, _ = faults.long_prompt(Api(server.ready()), 200)
    windows = wait_for(lambda: collector.named(trace_id, "window"), "the export", 20)
    assert all("bellpull.stall.cause" in window for window in windows)
    assert collector.named(trace_id, "stage")
    assert not collector.named(trace_id, "prefill")


def test_a_collector_that_never_answers_holds_up_neither_requests_nor_the_exit(processes):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            **QUICK,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",
            "OTEL_BSP_MAX_QUEUE_SIZE": "16",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "8",
        }
        server = processes.paced("--window-ms", 1, env=env)
        api = Api(server.ready())
        assert all(api.text("w1", max_tokens=5) for _ in range(30))
        server.signal(signal.SIGTERM)
        assert server.popen.wait(60) == 0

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
from testing.fleet import PacedFleet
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


@pytest.mark.parametrize(
    ("number", "state", "sampler"),
    [
        (signal.SIGKILL, "down", "always_on"),
        (signal.SIGSTOP, "frozen", "always_on"),
        (signal.SIGKILL, "down", "always_off"),
    ],
)
def test_a_recovery_is_one_tree_that_shows_the_move(processes, number, state, sampler):
    jaeger = Jaeger(processes)
    fleet = PacedFleet(processes, env=jaeger.env | {"OTEL_TRACES_SAMPLER": sampler})
    api = fleet.apis[0]
    stream = api.stream(C, prompt="w1", max_tokens=4000).wait_for_events(5)
    (first,) = {slot["engine"] for slot in api.busy_slots()}
    fleet.engine.freeze(0.2)
    jaeger.trace(stream.trace_id, "window")  # which is exported before its `decode` has ended
    fleet.add_engine()
    wait_for(lambda: api.states("engine") == ["up", "up"], "the second engine")
    fleet.engine.signal(number)
    wait_for(lambda: state in api.states("engine"), "the loss")
    stream.wait_for_events(5)
    fleet.engine.signal(signal.SIGCONT)
    stream.wait_for_events(20).leave()
    (second,) = {a["engine"] for a in api.look_up(stream.trace_id)["attempts"]} - {first}

    def whole():
        spans = jaeger.trace(stream.trace_id, f"POST {C}", "recovery")["spans"]
        return sum(span["operationName"] == "decode" for span in spans) >= 2 and spans

    spans = sorted(wait_for(whole, "both attempts"), key=lambda span: span["startTime"])
    ids = [span["spanID"] for span in spans]
    (root,) = (span for span in spans if not span["references"])
    assert len(set(ids)) == len(ids)
    assert all(ref["spanID"] in ids for span in spans for ref in span["references"])
    story = [s for s in spans if s["operationName"] in ("prefill", "decode", "recovery")]
    assert {span["references"][0]["spanID"] for span in story} == {root["spanID"]}
    assert [(s["operationName"], tags(s).get("bellpull.engine")) for s in story] == [
        *(("prefill", first), ("decode", first)),
        ("recovery", None),
        *(("prefill", second), ("decode", second)),
    ]
    _, lost, recovery, _, new = map(tags, story)
    assert (lost["bellpull.attempt.outcome"], bool(lost["error"])) == ("lost", True)
    assert (int(lost["bellpull.attempt"]), int(new["bellpull.attempt"])) == (1, 2)
    assert "error" not in new
    assert recovery["bellpull.stall.cause"] == f"engine_{state}"
    assert recovery["bellpull.recovery.reason"].startswith(f"{first} is {state}")
    assert (recovery["bellpull.recovery.from"], recovery["bellpull.recovery.to"]) == (first, second)


def test_an_attempt_that_ran_while_its_gateway_was_cut_off_leaves_no_orphan(processes):
    jaeger = Jaeger(processes)
    fleet = PacedFleet(processes, slots=1, env=jaeger.env)
    link = processes.slow_link(fleet.broker)
    api = Api(processes.bellpull("gateway", "--nats", link.url, env=jaeger.env).ready())
    # It is too near its end to have to give its slot up.
    first = fleet.apis[0].stream(C, prompt="w1", max_tokens=100).wait_for_events(1)
    queued = api.stream(C, prompt="w2", max_tokens=100)
    link.signal(signal.SIGSTOP)
    first.finish()
    jaeger.trace(queued.trace_id, "window")
    # The link keeps the next attempt too, which will start after it has been given up.
    wait_for(lambda: api.metric("bellpull_recoveries_total") >= 2, "the gateway to try again")
    link.signal(signal.SIGCONT)
    queued.finish()
    # The gateway exports the engine's two after its own.
    spans = jaeger.trace(queued.trace_id, f"POST {C}", "recovery", "prefill", "decode")["spans"]
    ids = {span["spanID"] for span in spans}
    assert all(ref["spanID"] in ids for span in spans for ref in span["references"])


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
    api = Api(server.ready())
    calm = api.post(C, prompt="w1", max_tokens=0).headers["x-trace-id"]
    trace_id, _ = faults.long_prompt(api, 200)
    windows = wait_for(lambda: collector.named(trace_id, "window"), "the export", 20)
    assert all("bellpull.stall.cause" in window for window in windows)
    assert collector.named(trace_id, "stage")
    wait_for(lambda: collector.named(trace_id, f"POST {C}"), "the spans that they hang from")
    assert collector.named(trace_id, "decode")
    assert not collector.named(calm, f"POST {C}") + collector.named(calm, "prefill")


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

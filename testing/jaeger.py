"""A real Jaeger. conda-forge's is older than OTLP, so it is fed through its Zipkin port."""

import httpx

from testing.processes import PLAIN_HTTP, free_port, tool, wait_for

# Every port that it would otherwise open on all interfaces.
OTHER_PORTS = [
    *("admin.http.host-port", "query.grpc-server.host-port", "http-server.host-port"),
    *(f"collector.{kind}-server.host-port" for kind in ("grpc", "http")),
    *(
        f"processor.{kind}.server-host-port"
        for kind in ("jaeger-binary", "jaeger-compact", "zipkin-compact")
    ),
]


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def find_trace(url, trace_id, *names):
    """The trace, once it has spans of all these names."""

    def look():
        response = httpx.get(f"{url}/api/traces/{trace_id}", **PLAIN_HTTP)
        trace = response.json()["data"][0] if response.is_success else {"spans": []}
        return {span["operationName"] for span in trace["spans"]} >= set(names) and trace

    return wait_for(look, f"spans {names}")


class Jaeger:
    def __init__(self, processes):
        zipkin, query = (f"127.0.0.1:{free_port()}" for _ in range(2))
        process = processes.start(
            tool("jaeger-all-in-one"),
            f"--collector.zipkin.host-port={zipkin}",
            f"--query.http-server.host-port={query}",
            *(f"--{name}=127.0.0.1:{free_port()}" for name in OTHER_PORTS),
        )
        process.says('"status":"ready"')
        self.url = f"http://{query}"
        self.env = {
            "OTEL_TRACES_EXPORTER": "zipkin",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://{zipkin}/api/v2/spans",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }

    def trace(self, trace_id, *names):
        return find_trace(self.url, trace_id, *names)

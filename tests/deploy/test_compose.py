"""The compose fleet at work. No container is started: see testing/compose.py."""

import json
import re
import signal
import time

import anthropic
import httpx
import openai
import pytest

from testing.api import Api, C, send_raw, text_of, together, user
from testing.compose import deployed
from testing.jaeger import find_trace
from testing.processes import ROOT, tool, wait_for

STORY = {"prompt": "Once", "seed": 1, "temperature": 1, "max_tokens": 80, "ignore_eos": True}
COUNTS = {"gateway": 3, "engine": 2}


@pytest.fixture(scope="module")
def started(smol_gguf, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("up"), smol_gguf, **COUNTS) as fleet:
        yield fleet


@pytest.fixture
def deployment(started):
    started.restart_the_dead()
    return started


def test_requests_are_spread_over_gateways_and_traced_in_jaeger(deployment):
    responses = [deployment.api.post(C, **STORY | {"max_tokens": 3}) for _ in range(6)]
    assert len({response.json()["choices"][0]["text"] for response in responses}) == 1
    assert all("3 generated" in gateway.process.log for gateway in deployment.of("gateway"))
    assert len({slot["engine"] for slot in deployment.api.get("/slots")}) == 2
    assert Api(deployment.api.url).post(C, **STORY).status_code == 401
    # The pages put their own host before it, and both ports are published on one address.
    port = deployment.api.get("/pages/config")["jaeger_url"]
    jaeger = f"http://{deployment.first_address['jaeger']}{port}"
    assert find_trace(
        jaeger, responses[0].headers["x-trace-id"], f"POST {C}", "placement", "doorbell"
    )


def test_nats_wants_its_password(deployment, processes):
    stranger = processes.bellpull("allocator", "--nats", deployment.first_address["nats"])
    assert stranger.says("Authorization Violation")


def test_every_query_of_the_dashboard_finds_data_in_prometheus(deployment, processes, tmp_path):
    address = deployment.first_address["prometheus"]
    gateways = [f"{gateway.address}:8080" for gateway in deployment.of("gateway")]
    shipped = ROOT / "deploy/prometheus.yml"
    (key := tmp_path / "key").write_text("k1")
    text = shipped.read_text().replace("/tmp/key", str(key)).replace("5s", "1s")
    config = tmp_path / "prometheus.yml"
    # It can be given no DNS server but the system's.
    config.write_text(
        re.sub(r"dns_sd_configs:.*", f"static_configs: [targets: {gateways}]", text, flags=re.S)
    )
    flags = (f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data")
    processes.start(tool("prometheus"), *flags, f"--web.listen-address={address}:9090")
    wait_for(lambda: deployment.passes_check(deployment.unstarted("prometheus")), "Prometheus")
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]

    def has_data(query):
        deployment.api.text("Once", max_tokens=2)
        response = httpx.get(f"http://{address}:9090/api/v1/query", params={"query": query})
        return any(r["value"][1] != "NaN" for r in response.json()["data"]["result"])

    for query in [target["expr"] for panel in panels for target in panel["targets"]]:
        wait_for(lambda q=query: has_data(q), query)


def test_a_frozen_service_fails_its_health_check(deployment):
    (allocator,) = deployment.of("allocator")
    allocator.process.signal(signal.SIGSTOP)
    time.sleep(0.1)
    checks = [deployment.passes_check(allocator) for _ in range(2)]
    allocator.process.signal(signal.SIGCONT)
    assert checks[1] is False
    deployment.wait_until_healthy("allocator")


def test_a_frozen_gateway_leaves_the_rotation_and_comes_back(deployment):
    frozen = deployment.of("gateway")[0].process
    served = frozen.log.count("generated")
    frozen.signal(signal.SIGSTOP)
    try:
        deployment.wait_for_gateways(2)
        assert all(together([lambda: deployment.api.text("Once", max_tokens=1)] * 9))
    finally:
        frozen.signal(signal.SIGCONT)
    deployment.wait_for_gateways(3)
    assert frozen.log.count("generated") == served


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_the_proxy_frees_its_slot(deployment, stream):
    api = deployment.api
    before = api.metric("bellpull_generated_tokens_total")
    with send_raw(api, **STORY | {"max_tokens": 8000}, stream=stream):
        wait_for(api.busy_slots, "a busy slot")
    wait_for(lambda: not api.busy_slots(), "a free slot")
    assert api.metric("bellpull_generated_tokens_total") - before < 500


def test_requests_find_the_one_gateway_that_is_left(deployment):
    """It has connections, so the dead ones look like better choices."""
    for gateway in deployment.of("gateway")[1:]:
        gateway.process.kill()
    assert all(together([lambda: deployment.api.text("Once", max_tokens=1)] * 9))


def test_it_serves_on_without_a_gateway_and_an_engine(deployment):
    api = deployment.api
    expected = api.text(**STORY)
    deployment.of("gateway")[0].process.kill()
    stream = api.stream(C, **STORY).wait_for_events(5)
    (slot,) = api.busy_slots()
    next(e for e in deployment.of("engine") if slot["engine"] in e.process.log).process.kill()
    assert text_of(stream.finish()) == expected
    assert all(api.text(**STORY | {"max_tokens": 1}) for _ in range(6))


def test_with_no_engine_the_gateways_still_say_why(deployment):
    for engine in deployment.of("engine"):
        engine.process.kill()
    deployment.wait_for_gateways(0)
    assert "no engine is running" in deployment.api.http.get("/health").json()["error"]["message"]
    assert deployment.api.http.get("/monitor").status_code == 200


def test_with_no_gateway_each_sdk_gets_a_503_of_its_own_shape(deployment):
    for gateway in deployment.of("gateway"):
        gateway.process.kill()
    deployment.wait_for_gateways(0, "alive")
    options = {"base_url": deployment.api.url, "api_key": "k1", "max_retries": 0}
    asked = {"model": "any", "messages": user("Hi"), "max_tokens": 1}
    with pytest.raises(openai.InternalServerError, match="no gateway is running") as caught:
        openai.OpenAI(**options).chat.completions.create(**asked)
    error = caught.value
    assert (error.status_code, error.type, error.code) == (503, "server_error", "unavailable")
    assert error.response.headers["retry-after"] == "1"
    with pytest.raises(anthropic.APIStatusError, match="no gateway is running") as caught:
        anthropic.Anthropic(**options).messages.create(**asked)
    assert caught.value.status_code == 503
    assert caught.value.body["error"]["type"] == "overloaded_error"

"""The deployment files. No container is started: see tests/support/compose.py."""

import json
import re
import signal
import subprocess
import time

import httpx
import pytest

from tests.support.api import Api, C, text_of
from tests.support.compose import Deployment, read_config
from tests.support.jaeger import find_trace
from tests.support.processes import ROOT, Processes, is_healthy, tool, wait_for

STORY = {"prompt": "Once", "seed": 1, "temperature": 1, "max_tokens": 80, "ignore_eos": True}


def test_the_dockerfile_passes_hadolint():
    result = subprocess.run([tool("hadolint"), ROOT / "Dockerfile"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_images_are_pinned_and_only_the_api_and_dashboards_are_published():
    services = read_config()["services"]
    ports = {(name, p["host_ip"]) for name, s in services.items() for p in s.get("ports", [])}
    assert ports == {(name, "127.0.0.1") for name in ("traefik", "jaeger", "grafana")}
    assert all(
        "build" in s or re.search(r":v?\d+\.\d+\.\d+", s["image"]) for s in services.values()
    )
    assert [name for name, s in services.items() if "healthcheck" not in s] == ["secrets"]


def test_cmake_finds_its_sources_in_what_the_dockerfile_copies(tmp_path):
    copied = re.findall(r"^COPY (?!--from)(.*) \S+$", (ROOT / "Dockerfile").read_text(), re.M)
    names = " ".join(copied).split()
    assert all(f"!{name}\n" in (ROOT / ".dockerignore").read_text() for name in names)
    subprocess.run(["cp", "-r", *names, tmp_path], cwd=ROOT, check=True)
    nanobind = subprocess.check_output([tool("python"), "-m", "nanobind", "--cmake_dir"], text=True)
    configure = [tool("cmake"), "-S", tmp_path, "-B", tmp_path / "build"]
    defines = [f"-Dnanobind_DIR={nanobind.strip()}", f"-DPython_EXECUTABLE={tool('python')}"]
    assert subprocess.run([*configure, *defines]).returncode == 0


@pytest.fixture(scope="module")
def deployment(smol_gguf, tmp_path_factory):
    variables = {
        "BELLPULL_MODEL": "/models/smol.gguf",
        "BELLPULL_API_KEY": "k1,k2",
        "BELLPULL_THREADS": "1",
    }
    config = read_config(**variables, OTEL_TRACES_EXPORTER="zipkin")
    with Processes(tmp_path_factory.mktemp("up")) as processes:
        (processes.folder / "models").mkdir()
        (processes.folder / "models/smol.gguf").symlink_to(smol_gguf)
        deployed = Deployment(processes, config, {"gateway": 3, "engine": 2})
        names = [name for name, service in config["services"].items() if "profiles" not in service]
        for name in names:
            deployed.up(name)
        for name in set(names) - {"secrets"}:
            deployed.wait_until_healthy(name)
        deployed.api = Api(f"http://{deployed.addresses['traefik'][0]}:8080", "k1")
        wait_for(lambda: all(is_healthy(deployed.api.url) for _ in range(6)), "every gateway")
        yield deployed
        deployed.docker.close()


def test_requests_are_spread_over_gateways_and_traced_in_jaeger(deployment):
    responses = [deployment.api.post(C, **STORY | {"max_tokens": 3}) for _ in range(6)]
    assert len({response.json()["choices"][0]["text"] for response in responses}) == 1
    assert all("3 generated" in gateway.log for gateway in deployment.running["gateway"])
    assert len({slot["engine"] for slot in deployment.api.get("/slots")}) == 2
    assert Api(deployment.api.url).post(C, **STORY).status_code == 401
    jaeger = f"http://{deployment.addresses['jaeger'][0]}:16686"
    assert find_trace(
        jaeger, responses[0].headers["x-trace-id"], f"POST {C}", "placement", "doorbell"
    )


def test_nats_wants_its_password(deployment, processes):
    stranger = processes.bellpull("allocator", "--nats", deployment.addresses["nats"][0])
    assert stranger.says("Authorization Violation")


def test_every_query_of_the_dashboard_finds_data_in_prometheus(deployment, processes, tmp_path):
    address = deployment.addresses["prometheus"][0]
    gateways = [f"{gateway}:8080" for gateway in deployment.addresses["gateway"]]
    shipped = ROOT / "deploy/prometheus.yml"
    (key := tmp_path / "key").write_text("k1")
    text = shipped.read_text().replace("/tmp/key", str(key)).replace("5s", "1s")
    config = tmp_path / "prometheus.yml"
    # There is no Docker DNS here.
    config.write_text(
        re.sub(r"dns_sd_configs:.*", f"static_configs: [targets: {gateways}]", text, flags=re.S)
    )
    flags = (f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data")
    processes.start(tool("prometheus"), *flags, f"--web.listen-address={address}:9090")
    deployment.wait_until_healthy("prometheus")
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]

    def has_data(query):
        deployment.api.text("Once", max_tokens=2)
        response = httpx.get(f"http://{address}:9090/api/v1/query", params={"query": query})
        return any(r["value"][1] != "NaN" for r in response.json()["data"]["result"])

    for query in [target["expr"] for panel in panels for target in panel["targets"]]:
        wait_for(lambda q=query: has_data(q), query)


def test_a_frozen_service_fails_its_health_check(deployment):
    (address,), (allocator,) = deployment.addresses["allocator"], deployment.running["allocator"]
    allocator.signal(signal.SIGSTOP)
    time.sleep(0.1)
    checks = [deployment.is_healthy("allocator", address) for _ in range(2)]
    allocator.signal(signal.SIGCONT)
    assert checks[1] is False
    deployment.wait_until_healthy("allocator")


def test_it_serves_on_without_a_gateway_and_an_engine(deployment):
    api = deployment.api
    expected = api.text(**STORY)
    deployment.running["gateway"][0].kill()
    stream = api.stream(C, **STORY).wait_for_events(5)
    (slot,) = api.busy_slots()
    next(e for e in deployment.running["engine"] if slot["engine"] in e.log).kill()
    assert text_of(stream.finish()) == expected
    assert all(api.text(**STORY | {"max_tokens": 1}) for _ in range(6))

"""scripts/rollout on the compose fleet, with the real proxy and processes for containers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from testing.api import C, pears, text_of
from testing.compose import REPLICATED, deployed
from testing.processes import wait_for
from tests.support.docker_command import rollout

STORY = {"prompt": "Once", "seed": 1, "temperature": 1, "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def deployment(smol_gguf, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("up"), smol_gguf, gateway=2, engine=2) as fleet:
        yield fleet


def addresses(deployment):
    return {name: {container.address for container in deployment.of(name)} for name in REPLICATED}


def under_load(deployment, action):
    """Its result, once every request that was sent meanwhile has had the right reply."""
    api, is_over = deployment.api, threading.Event()
    expected = api.text(**STORY)
    asks = [
        lambda: text_of(api.events(C, **STORY)),
        # Too large for the proxy to keep and send again.
        lambda: api.text(**STORY, padding=pears(40_000)),
        lambda: expected if api.get("/v1/models")["data"] else None,
    ]

    def client(ask):
        count = 0
        while not is_over.wait(0.25):
            assert ask() == expected
            count += 1
        return count

    with ThreadPoolExecutor(len(asks)) as pool:
        clients = [pool.submit(client, ask) for ask in asks]
        try:
            result = action()
        finally:
            is_over.set()
    counts = [client.result() for client in clients]
    assert min(counts) > 0
    print(f"{sum(counts)} requests")
    return result


def test_a_new_setting_reaches_every_container_and_no_request_fails(deployment, tmp_path):
    before = addresses(deployment)
    deployment.variables |= {"BELLPULL_BATCH": "5", "BELLPULL_JAEGER_URL": "http://jaeger.test"}
    done = under_load(deployment, lambda: rollout(deployment, tmp_path))
    assert done.returncode == 0, done.stderr
    for name, now in addresses(deployment).items():
        assert (len(now), now & before[name]) == (len(before[name]), set())
    wait_for(lambda: len(deployment.api.get("/slots")) == 2 * 5, "the new slots alone")
    assert deployment.api.get("/pages/config")["jaeger_url"] == "http://jaeger.test"
    assert deployment.most_running == {"engine": 3, "allocator": 2, "gateway": 4}


def test_the_split_profile_serves_and_is_rolled_out_with_its_stages(shallow, tmp_path):
    with deployed(tmp_path, shallow, engine=0, stage=1, **{"engine-split": 1}) as fleet:
        before = addresses(fleet)
        done = under_load(fleet, lambda: rollout(fleet, tmp_path, "engine-split"))
        assert done.returncode == 0, done.stderr
        for name in ("engine-split", "stage"):
            assert len(addresses(fleet)[name] - before[name]) == len(fleet.of(name)) == 1
        assert fleet.of("stage")[0].process.says("holds layers")


def test_an_old_gateway_stays_for_as_long_as_its_reply_lasts(deployment, tmp_path):
    old = deployment.of("gateway")
    stream = deployment.api.stream(C, **STORY | {"max_tokens": 8000}).wait_for_events(1)
    with ThreadPoolExecutor(1) as pool:
        rolling = pool.submit(rollout, deployment, tmp_path, "gateway")
        wait_for(lambda: sum(gateway.is_running for gateway in old) == 1, "the idle one to go")
        stream.wait_for_events(30)
        assert not rolling.done()
        stream.leave()
    assert rolling.result().returncode == 0
    assert "error" not in stream.events[-1]


def test_a_mistyped_model_stops_the_rollout_and_the_old_fleet_serves_on(deployment, tmp_path):
    before = addresses(deployment)
    deployment.variables["BELLPULL_MODEL"] = "/host/mistyped.gguf"
    done = under_load(deployment, lambda: rollout(deployment, tmp_path))
    assert done.returncode == 1
    assert "mistyped.gguf does not exist" in done.stderr
    assert addresses(deployment) == before


def test_only_bellpulls_own_services_can_be_named(deployment, tmp_path):
    done = rollout(deployment, tmp_path, "nats")
    assert (done.returncode, "name any of: engine" in done.stderr) == (1, True)

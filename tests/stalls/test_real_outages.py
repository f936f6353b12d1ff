"""Real processes are killed, frozen and cut off, and the other gateway is asked what happened."""

import signal

import pytest

from testing.api import Api, C
from testing.fleet import PacedFleet
from testing.processes import wait_for

ENDLESS = {"prompt": "w1", "max_tokens": 8000}


@pytest.fixture
def fleet(processes):
    return PacedFleet(processes)


def await_state(api, kind, state):
    wait_for(lambda: state in api.states(kind), f"{kind} to be {state}")


def assert_main_cause(request, cause):
    """A busy machine may add small losses of its own."""
    main, *others = request["losses"]
    assert main["cause"] == cause
    assert sum(loss["lost_ms"] for loss in request["losses"]) < request["duration_ms"]
    assert main["lost_ms"] > max([1000, *(loss["lost_ms"] for loss in others)])


@pytest.mark.parametrize(
    ("victim", "kind", "cause", "absence"),
    [
        ("engine", "engine", "engine_frozen", "frozen"),
        ("link", "engine", "cut_off", "cut_off"),
        ("broker", "nats", "nats_down", "frozen"),
    ],
)
def test_a_freeze_is_named_while_it_lasts_and_afterwards(fleet, victim, kind, cause, absence):
    own, other = fleet.apis
    stream = own.stream(C, **ENDLESS).wait_for_events(5)
    getattr(fleet, victim).signal(signal.SIGSTOP)
    await_state(other, kind, "frozen")
    wait_for(lambda: any(s["ongoing"] for s in own.get("/stalls")["stalls"]), "the stall")
    wait_for(lambda: "frozen" in own.http.get("/health").text, "/health to say so")
    getattr(fleet, victim).signal(signal.SIGCONT)
    stream.wait_for_events(20).leave()
    assert_main_cause(other.look_up(stream.request_id), cause)
    (service,) = (s for s in own.get("/services")["services"] if s["kind"] == kind)
    assert (service["state"], service["last_absence"]["state"]) == ("up", absence)


def test_a_killed_broker_is_named_and_nobody_else_is_blamed(fleet):
    own, other = fleet.apis
    stream = own.stream(C, **ENDLESS).wait_for_events(5)
    fleet.broker.kill()
    wait_for(lambda: "NATS cannot be reached" in own.http.get("/health").text, "/health to say so")
    states = [own.states(kind) for kind in ("nats", "engine", "allocator")]
    assert states == [["down"], ["unknown"], ["unknown"]]
    assert "NATS" in other.get("/stalls")["not_known"][0]
    fleet.broker.start()
    stream.wait_for_events(20).leave()
    assert_main_cause(other.look_up(stream.trace_id), "nats_down")


def test_a_frozen_gateways_request_is_not_known_until_it_thaws(fleet):
    own, other = fleet.apis
    stream = own.stream(C, **ENDLESS).wait_for_events(5)
    path = f"/requests?id={stream.request_id}"
    wait_for(lambda: [r["phase"] for r in other.get(path)["requests"]] == ["decode"], "its news")
    fleet.gateways[0].signal(signal.SIGSTOP)
    await_state(other, "gateway", "frozen")
    (request,) = other.get(path)["requests"]
    assert (request["state"], "fell silent" in request["not_known"][0]) == ("unknown", True)
    wait_for(lambda: not other.busy_slots(), "the engine to give it up")
    fleet.gateways[0].signal(signal.SIGCONT)
    wait_for(other.busy_slots, "its next attempt")
    stream.wait_for_events(20).leave()
    request = other.look_up(stream.request_id)
    assert_main_cause(request, "gateway_frozen")
    assert request["attempts"][0]["reason"] == f"{request['gateway']} was frozen"


def test_one_frozen_process_with_all_services_loses_its_time_once(processes):
    server = processes.paced("--row-ms", 0)
    api = Api(server.ready())
    stream = api.stream(C, **ENDLESS).wait_for_events(5)
    server.freeze(2)
    stream.wait_for_events(20).leave()
    assert_main_cause(api.look_up(stream.request_id), "engine_frozen")


def test_a_request_is_found_after_every_gateway_is_replaced_and_else_is_not_known(fleet):
    reply = fleet.apis[0].post(C, prompt="w1 w2 w3", max_tokens=5)
    name = reply.json()["id"]
    (found,) = fleet.apis[1].get(f"/requests?id={name}")["requests"]
    assert found["trace_id"] == reply.headers["x-trace-id"]
    assert (found["status"], found["prompt_tokens"], found["generated_tokens"]) == (200, 3, 5)
    new = fleet.add_gateway()
    api = Api(new.ready())
    api.look_up(name)
    for gateway in fleet.gateways:
        gateway.kill()
    assert api.look_up(name) == found
    new.kill()
    answer = Api(fleet.add_gateway().ready()).get(f"/requests?id={name}")
    assert (answer["requests"], answer["known_since"] > found["as_of"]) == ([], True)

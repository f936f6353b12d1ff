"""Each service is killed, frozen and cut off on a simulated clock, where lost time is exact."""

import asyncio

import pytest

from bellpull.allocator.service import Allocator
from bellpull.engine.config import SchedulerConfig
from bellpull.gateway.http.diagnosis.entries import service_entries
from bellpull.gateway.limits.context import Client
from tests.support.simulation import World, fleet, simulated
from tests.support.toy import words

ONE_SLOT = {"config": SchedulerConfig(1)}
USUAL_S = 0.012 + 99 * 0.011  # for 100 tokens


def states(world, gateway=None):
    entries = service_entries(gateway or world.first_gateway, Client())
    return {entry["id"]: entry["state"] for entry in entries}


def problems(world):
    entries = service_entries(world.first_gateway, Client())
    return [entry["problem"] for entry in entries if entry["problem"]]


def lost_s(request):
    return {(loss.cause, loss.service): loss.lost_ms / 1e3 for loss in request.summary().losses}


def allocator_of(world):
    (node,) = world.nodes(Allocator)
    return node, next(name for name in states(world) if name.startswith("allocator"))


async def streaming(world, tokens=100):
    request = world.request(words(2), tokens)
    await asyncio.sleep(0.5)
    return request


async def assert_lost(request, blame, outage_s):
    """The outage gets its own length, a recovery the rest, and together they are the delay."""
    await request
    request.check()
    lost = lost_s(request)
    assert lost.pop(blame) == pytest.approx(outage_s, abs=0.3)
    assert set(lost) <= {("recovery", "")}
    delay_s = request.times[-1] - request.began - USUAL_S
    assert sum(lost_s(request).values()) == pytest.approx(delay_s, abs=0.15)


@simulated
async def test_a_killed_engine_is_named_and_its_streams_show_the_move():
    world, engines = await fleet({}, {})
    request = await streaming(world)
    (first,) = (n for n in engines if n.service.instance.live)
    (second,) = (n for n in engines if n is not first)
    first.kill()
    await assert_lost(request, ("engine_down", first.service.id), 1.4)
    lost, new = request.summary().attempts
    assert (lost.engine, lost.number, lost.outcome) == (first.service.id, 1, "lost")
    assert lost.reason.startswith(f"{first.service.id} is down")
    assert (new.engine, new.number, new.outcome) == (second.service.id, 2, "length")
    assert request.summary().unaccounted_engines == [first.service.id]
    assert len(request.stalls()) == 1
    assert states(world)[first.service.id] == "down"
    assert problems(world) == [lost.reason]

    world.engine()
    await asyncio.sleep(0.1)
    assert (states(world)[first.service.id], problems(world)) == ("down", [])


@simulated
async def test_a_silent_engine_counts_as_frozen_until_it_shows_that_it_was_cut_off():
    world, (engine,) = await fleet({})
    request, name = await streaming(world), engine.service.id
    engine.is_up = False
    await asyncio.sleep(3)
    assert states(world)[name] == "frozen"
    assert f"{name} is frozen" in world.first_gateway.problem()
    (stall,) = request.stalls()
    assert (stall.is_ongoing, stall.losses[0].cause) == (True, "engine_frozen")
    engine.is_up = True
    await assert_lost(request, ("cut_off", name), 3)
    (entry,) = (e for e in service_entries(world.first_gateway, Client()) if e["id"] == name)
    assert (entry["state"], entry["last_absence"]["state"]) == ("up", "cut_off")


@simulated
async def test_a_hung_engine_gets_the_time_before_it_noticed_too():
    world, (engine,) = await fleet({})
    request, name = await streaming(world), engine.service.id
    engine.stages.hang()
    await asyncio.sleep(6)
    assert states(world)[name] == "hung"
    engine.stages.go_on()
    await assert_lost(request, ("engine_hung", name), 6)


@pytest.mark.parametrize("is_killed", [True, False])
@simulated
async def test_a_request_that_arrives_without_an_allocator_names_it(is_killed):
    world, _ = await fleet({})
    node, name = allocator_of(world)
    node.kill() if is_killed else setattr(node, "is_up", False)
    request = world.request(words(2), 100)
    await asyncio.sleep(3)
    state = "down" if is_killed else "frozen"
    assert states(world)[name] == state
    assert f"{name} is {state}" in world.first_gateway.problem()
    world.allocator()
    await assert_lost(request, (f"allocator_{state}", name), 3)


@simulated
async def test_a_wait_for_a_slot_is_the_allocators_fault_only_while_that_is_gone():
    world, _ = await fleet(ONE_SLOT | {"costs": (0.1, 0)})
    first, second = (world.request(words(2, n), 100) for n in range(2))
    await asyncio.sleep(2)
    node, name = allocator_of(world)
    node.kill()
    await asyncio.sleep(3)
    world.allocator()
    await second
    lost = lost_s(second)
    assert lost["allocator_down", name] == pytest.approx(3, abs=0.3)
    assert sum(lost.values()) == pytest.approx(first.times[-1] - first.began, abs=0.1)
    assert lost["no_free_slot", ""] > 4
    assert lost_s(first) == {}


@simulated
async def test_without_the_bus_nobody_else_is_blamed_and_running_and_queued_replies_lose_it_once():
    world, (engine,) = await fleet(ONE_SLOT)
    request = world.request(words(2), 100, n=2)
    await asyncio.sleep(0.5)
    world.network.drop = 1
    await asyncio.sleep(4)
    gateway = world.first_gateway
    assert states(world).pop(gateway.id) == "cut_off"
    assert [state for name, state in states(world).items() if name != gateway.id] == ["unknown"] * 2
    assert "NATS" in gateway.problem()
    world.network.drop = 0
    await request
    assert lost_s(request)["nats_down", ""] == pytest.approx(4, abs=0.4)
    assert {cause for cause, _ in lost_s(request)} <= {"nats_down", "recovery", "no_free_slot"}
    assert "NATS" in request.summary().attempts[0].reason
    assert (states(world)[engine.service.id], problems(world)) == ("up", [])


@simulated
async def test_an_outage_of_another_models_engine_explains_nothing():
    world, (_, other) = await fleet(ONE_SLOT | {"costs": (0.05, 0)}, {"model": "other"})
    _, second = (world.request(words(2, n), 100, model="toy") for n in range(2))
    other.kill()
    await second
    assert list(lost_s(second)) == [("no_free_slot", "")]


@simulated
async def test_a_lost_frame_is_a_recovery_and_no_outage():
    world, _ = await fleet({})
    request = await streaming(world)
    world.network.drop = 1
    await asyncio.sleep(0.1)
    world.network.drop = 0
    await request
    assert [cause for cause, _ in lost_s(request)] == ["recovery"]
    assert request.summary().attempts[0].reason == "a message was lost on the bus"


@simulated
async def test_a_service_that_shuts_down_is_no_problem_and_leaves_the_list():
    world, (leaving, _) = await fleet({}, {})
    leaving.service.close()
    await asyncio.sleep(2)
    assert (states(world)[leaving.service.id], problems(world)) == ("stopped", [])
    await asyncio.sleep(60)
    assert leaving.service.id not in states(world)


@simulated
async def test_a_request_that_fails_for_an_outage_is_told_which():
    world, (engine,) = await fleet({})
    request = await streaming(world)
    engine.kill()
    await request
    assert f"{engine.service.id} is down" in request.error.message
    assert list(lost_s(request)) == [("engine_down", engine.service.id)]


@simulated
async def test_what_the_next_engine_loses_during_a_recovery_is_not_lost_twice():
    world, (first,) = await fleet({})
    request = await streaming(world)
    second = world.engine()
    second.stages.delays["descheduled", 0] = 3
    first.kill()
    await asyncio.sleep(2)
    second.stages.delays.clear()
    await request
    lost = lost_s(request)
    assert lost["starved_cpu", ""] == pytest.approx(3, abs=0.1)
    assert sum(lost.values()) == pytest.approx(request.times[-1] - request.began - USUAL_S, abs=0.1)


@simulated
async def test_a_prompt_that_had_hardly_begun_loses_only_that_beginning():
    world, (first,) = await fleet({})
    usual_s = (await world.request(words(6000, 1), 1)).first_token_s
    request = world.request(words(6000, 2), 1)
    await asyncio.sleep(0.6)
    world.engine()
    first.kill()
    await request
    assert sum(lost_s(request).values()) == pytest.approx(request.first_token_s - usual_s, abs=0.1)


@simulated
async def test_a_later_outage_is_not_why_an_attempt_was_lost():
    world, (engine,) = await fleet({})
    request = await streaming(world)
    engine.kill()
    await asyncio.sleep(2)
    world.network.drop = 1
    await asyncio.sleep(1.5)
    world.network.drop = 0
    world.engine()
    await request
    assert request.summary().attempts[0].reason.startswith(f"{engine.service.id} is down")


@simulated
async def test_an_allocator_that_was_never_heard_is_listed_and_blamed():
    world = World()
    world.engine()
    world.gateway()
    await asyncio.sleep(1)
    request = world.request(words(2), 100)
    await asyncio.sleep(3)
    assert states(world)["allocator"] == "unknown"
    world.allocator()
    await assert_lost(request, ("allocator_down", ""), 3)


@simulated
async def test_one_of_two_that_stays_away_is_a_problem_for_five_minutes_and_the_last_for_longer():
    world, engines = await fleet({}, {})
    engines[0].kill()
    await asyncio.sleep(301)
    assert (states(world)[engines[0].service.id], problems(world)) == ("down", [])
    engines[1].kill()
    await asyncio.sleep(301)
    assert len(problems(world)) == 2

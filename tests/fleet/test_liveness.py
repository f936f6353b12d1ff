"""Hung is not slow, and slow is not dead. Real services on a simulated clock."""

import asyncio

import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler.speculation.speculator import Speculation
from tests.support.simulation import fleet, running, simulated, toy_draft
from tests.support.toy import encoder, words


@pytest.mark.parametrize("part", ["stage", "draft", "encoder"])
@simulated
async def test_the_streams_of_a_hung_engine_move_on(part, caplog):
    draft, stuck = toy_draft(), []
    more = {"speculation": Speculation(3, draft), "encoder": encoder(is_stuck=lambda: bool(stuck))}
    world, (hung,) = await fleet(more)
    request = world.request(words(5), 2000)
    await asyncio.sleep(0.5)
    other = world.engine()
    {"stage": hung.stages.hang, "draft": draft.executor.hang}.get(part, lambda: stuck.append(1))()
    await asyncio.sleep(5)
    assert (running(hung), running(other)) == ([], [request.name])
    assert (hung.service.is_hung, world.first_gateway.problem()) == (True, None)
    (await request).check()
    assert request.error is None
    assert part in next(line for line in caplog.messages if "is hung" in line)


@simulated
async def test_a_lone_engine_that_hangs_fails_health_and_may_recover():
    world, (node,) = await fleet({})
    request = world.request(words(5), 200)
    await asyncio.sleep(0.5)
    node.stages.hang()
    await asyncio.sleep(4.6)
    assert "is hung" in world.first_gateway.problem()
    node.stages.go_on()
    (await request).check()
    assert (request.error, world.first_gateway.problem()) == (None, None)


@simulated
async def test_an_engine_that_stays_hung_ends_and_its_request_fails_aloud():
    world, (node,) = await fleet({})
    request = world.request(words(5), 200)
    await asyncio.sleep(0.5)
    node.stages.hang()
    assert (await request).error.status == 503
    assert await node.service.failure == "a stage has made no progress for 60 s"


@simulated
async def test_windows_of_minutes_are_no_hang():
    world, (node,) = await fleet({"costs": (100, 0)})
    request = await world.request(words(5), 3)
    request.check()
    assert (request.error, world.metric("recoveries_total"), node.service.is_hung) == (
        None,
        0,
        False,
    )


@pytest.mark.parametrize("hop_s", [0.3, 0.85, 2.5])
@simulated
async def test_a_slow_bus_is_no_death(hop_s):
    world, _ = await fleet({"config": SchedulerConfig(2)})
    world.network.hop_s = hop_s
    await asyncio.sleep(10)
    for _ in range(2):
        before = world.metric("recoveries_total")
        for request in await asyncio.gather(*(world.request(words(5, n), 50) for n in range(5))):
            request.check()
            assert request.error is None
    assert world.metric("recoveries_total") == before  # it has learnt how long to wait


@simulated
async def test_a_lost_cancel_is_sent_again():
    world, (node,) = await fleet({"config": SchedulerConfig(1)})
    requests = [world.request(words(5), 4000) for _ in range(2)]
    await asyncio.sleep(0.2)
    world.network.drop = 1
    for request in requests:
        request.leave()
    world.network.drop = 0
    await asyncio.sleep(1.5)
    assert running(node) == []


@simulated
async def test_a_lost_placement_frees_its_slot_and_is_made_again():
    world, (node,) = await fleet({"config": SchedulerConfig(1)})
    node.is_up = False
    request = world.request(words(5), 5)
    await asyncio.sleep(0.01)
    node.is_up = True
    (await request).check()
    assert request.first_token_s < 2

"""Engines of one name that differ in room, arithmetic or weights never cut or change a reply."""

import asyncio

import pytest

from bellpull.engine.config import SchedulerConfig
from tests.support.simulation import fleet, running, simulated
from tests.support.toy import words

SMALL = [{"kv_tokens": 320}, {"context": 320}]


@pytest.mark.parametrize("small", SMALL)
@simulated
async def test_a_request_goes_only_where_it_fits(small):
    world, (little, large) = await fleet(small, {"config": SchedulerConfig(1)})
    requests = [world.request(words(300), 100), world.request(words(400), 5)]
    fitting = world.request(words(5), 100)
    await asyncio.sleep(0.1)
    assert (running(little), running(large)) == ([fitting.name], [requests[0].name])
    for request in await asyncio.gather(*requests):
        assert request.error is None
        request.check()


@pytest.mark.parametrize("small", SMALL)
@simulated
async def test_a_reply_with_no_limit_moves_on_when_it_outgrows_its_engine(small):
    world, (little, _) = await fleet(small, {"context": 500})
    requests = [world.request(words(5, n), None) for n in range(2)]
    await asyncio.sleep(0.1)
    assert running(little)
    for request in await asyncio.gather(*requests):
        request.check()
        assert (request.error, request.state.totals().tokens) == (None, 495)


@simulated
async def test_it_does_not_begin_where_it_could_go_on_only_with_other_arithmetic():
    world, (little, _) = await fleet({"context": 320, "fingerprint": "w-b"}, {"context": 500})
    for n in range(3):
        world.request(words(5, n), None)
    await asyncio.sleep(0.1)
    assert running(little) == []


@pytest.mark.parametrize("tokens", [600, None])
@pytest.mark.parametrize(
    ("survivor", "cause"),
    [({"context": 400}, "has room for"), ({"fingerprint": "other-a"}, "with the weights w")],
)
@simulated
async def test_failover_fails_aloud_where_it_would_cut_or_change(survivor, cause, tokens):
    world, (first,) = await fleet({})
    request = world.request(words(5), tokens)
    await asyncio.sleep(0.2)
    world.engine(**survivor)
    first.kill()
    (await request).check()
    assert (request.error.status, cause in request.error.message) == (503, True)


@pytest.mark.parametrize(("step_s", "fingerprints"), [(0.01, ["w-a"]), (60, ["w-a", "w-q8"])])
@simulated
async def test_a_stream_waits_for_its_fingerprint_until_engine_wait(step_s, fingerprints):
    world, (first,) = await fleet({"config": SchedulerConfig(1)})
    request = world.request(words(5), 200)
    world.engine(SchedulerConfig(1), costs=(step_s, 0.001))
    await asyncio.sleep(0.1)
    world.request(words(5, 1), 190)
    await asyncio.sleep(0.1)
    world.engine(fingerprint="w-q8")
    first.kill()
    (await request).check()
    assert (request.error, request.state.fingerprints) == (None, fingerprints)
    assert request.longest_gap_s < 7.5


@simulated
async def test_a_sequence_that_has_yielded_waits_for_its_own_arithmetic_however_long():
    world, _ = await fleet({"config": SchedulerConfig(2), "costs": (0.1, 0)})
    hog = world.request(words(5), 150, n=2, tenant="a")
    await asyncio.sleep(1)
    world.request(words(5), 200, tenant="b")
    await asyncio.sleep(1)
    world.engine(fingerprint="w-q8")
    (await hog).check()
    assert (hog.error, hog.state.fingerprints) == (None, ["w-a"])


@simulated
async def test_a_request_never_mixes_weights_and_the_operator_is_told(caplog):
    world, _ = await fleet(*({"config": SchedulerConfig(2), "fingerprint": f"{w}-a"} for w in "xy"))
    requests = await asyncio.gather(*(world.request(words(5, n), 20, n=4) for n in range(6)))
    assert [request.error for request in requests] == [None] * 6
    assert {tuple(request.state.fingerprints) for request in requests} == {("x-a",), ("y-a",)}
    (warning,) = [line for line in caplog.messages if "different weights" in line]
    assert "engine-1 has x, engine-2 has y" in warning


@simulated
async def test_replies_that_pause_together_go_on_each_with_its_own_arithmetic():
    world, nodes = await fleet(
        *({"config": SchedulerConfig(1), "fingerprint": f"w-{k}"} for k in "ab")
    )
    request, ledger = world.request(words(10), 300, n=2), world.first_gateway.ledger
    await asyncio.sleep(1)
    ledger._limit_of = lambda tenant: 6000
    ledger.spend("", 6100)
    (await request).check()
    assert request.longest_gap_s > 5
    assert all(300 < node.service.instance.scheduler.rows < 340 for node in nodes)

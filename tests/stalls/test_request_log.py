"""A request's times, and the log that every gateway keeps of them, on a simulated clock."""

import asyncio
import time

import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.gateway.http.diagnosis.entries import coverage
from bellpull.gateway.http.diagnosis.stall_list import StallFilter, stall_list
from bellpull.gateway.http.pages.state import fleet_state
from bellpull.gateway.limits.context import Client
from bellpull.gateway.observability import request_log
from bellpull.gateway.observability.request_log import RequestLog
from bellpull.gateway.service import Gateway
from bellpull.telemetry.ids import id_in
from bellpull_schemas.losses import Loss, Stall
from bellpull_schemas.request_log import RequestStall, RequestSummary
from tests.support.simulation import fleet, simulated
from tests.support.toy import words

ONE_SLOT = {"config": SchedulerConfig(1)}
REQUEST, TRACE = "chatcmpl-5b0e7c41d2a98f3366c1e0ab", "0c5f1e9a7b3d48c2a6e4d0917f82b3c5"


def everybody(tenant):
    return True


@simulated
async def test_a_requests_time_is_divided_into_queue_prompt_and_decoding():
    world, (engine,) = await fleet(ONE_SLOT)
    first, second = world.request(words(2), 50), world.request(words(200, 1), 51)
    await second
    # A window costs 10 ms, and 1 ms for each row.
    expected = {"queue": 12 + 49 * 11, "prompt": 10 + 200, "decode": 50 * 11}
    summary = second.summary()
    assert {name: summary.phase_ms[name] for name in expected} == pytest.approx(expected, abs=15)
    assert [(a.engine, a.slot, a.outcome) for a in summary.attempts] == [
        (engine.service.id, 0, "length")
    ]
    assert [loss.cause for loss in summary.losses] == ["no_free_slot"]
    assert (first.summary().losses, first.summary().unaccounted_engines) == ([], [])


@simulated
async def test_lost_time_that_is_no_stall_still_has_its_cause():
    world, (engine,) = await fleet({})
    engine.stages.delays["handoff", 0] = 0.002
    request = await world.request(words(2), 200)
    (loss,) = request.summary().losses
    assert (request.stalls(), loss.cause) == ([], "handoff_wait")
    assert loss.lost_ms == pytest.approx(200 * 2, rel=0.02)


@simulated
async def test_replies_that_lose_the_same_seconds_lose_them_once():
    world, (engine,) = await fleet({})
    engine.stages.delays["handoff", 0] = 0.02
    request = await world.request(words(2), 50, n=3)
    assert request.summary().losses[0].lost_ms == pytest.approx(50 * 20, rel=0.03)
    assert len(request.stalls()) == 3
    (total,) = stall_list([request.summary()], StallFilter(), 0, ())["by_cause"]
    assert (total["stalls"], total["lost_ms"]) == (3, request.summary().losses[0].lost_ms)


@simulated
async def test_replies_that_follow_each_other_add_their_losses_up():
    world, (engine,) = await fleet({"config": SchedulerConfig(2)})
    engine.stages.delays["handoff", 0] = 0.02
    request = await world.request(words(2), 10, n=16)
    lost_ms = {loss.cause: loss.lost_ms for loss in request.summary().losses}
    assert lost_ms["handoff_wait"] == pytest.approx(8 * 10 * 20, rel=0.1)


@simulated
async def test_time_in_a_window_that_has_not_ended_is_not_known():
    world, (engine,) = await fleet({})
    request = world.request(words(2), 1000)
    await asyncio.sleep(0.5)
    assert request.summary().unaccounted_engines == []
    engine.stages.delays["descheduled", 0] = 20
    await asyncio.sleep(2)
    assert request.summary().unaccounted_engines == [engine.service.id]
    request.leave()
    await asyncio.sleep(3)
    assert (request.stalls(), request.summary().unaccounted_engines) == ([], [engine.service.id])


@simulated
async def test_a_request_is_not_called_calm_while_its_engines_last_word_is_awaited():
    world, (engine,) = await fleet({})
    request = world.request(words(2), 1000)
    await asyncio.sleep(0.5)
    engine.is_up = False
    request.leave()
    await request
    assert request.summary().unaccounted_engines == [engine.service.id]


@simulated
async def test_a_service_that_starts_does_not_have_a_long_queue_summarised_again():
    world, _ = await fleet(ONE_SLOT | {"costs": (1000, 0)})
    requests = [world.request(words(2), 1000) for _ in range(10)]
    await asyncio.sleep(2)
    versions = [request.summary().version for request in requests]
    world.engine(model="other")
    world.gateway()
    await asyncio.sleep(2)
    assert [request.summary().version for request in requests] == versions


@simulated
async def test_a_client_that_gives_up_still_has_its_losses():
    world, (engine,) = await fleet({})
    engine.stages.delays["handoff", 0] = 0.002
    request = world.request(words(2), 1000)
    await asyncio.sleep(1.3)
    request.leave()
    await asyncio.sleep(0.1)
    summary = request.summary()
    assert summary.losses[0].lost_ms == pytest.approx(100 * 2, rel=0.05)
    assert (summary.status, summary.unaccounted_engines) == (499, [])


@simulated
async def test_every_gateway_counts_the_whole_fleets_queue():
    world, _ = await fleet(ONE_SLOT)
    world.gateway()
    await world.ready()
    for node, n in zip(gateways := world.nodes(Gateway), (3, 4), strict=True):
        world.request(words(2), 5000, node, n=n)
    await asyncio.sleep(0.6)
    assert [(await fleet_state(n.service, Client(), 0))["queued"] for n in gateways] == [6, 6]
    gateways[0].is_up = False
    await asyncio.sleep(2)
    assert (await fleet_state(gateways[0].service, Client(), 0))["queued"] == 3  # its own


@simulated
async def test_the_log_outlives_every_gateway_that_wrote_it(monkeypatch):
    monkeypatch.setattr("bellpull.gateway.observability.log_sync.PIECE_BYTES", 1000)
    world, _ = await fleet({})
    since, requests = world.first_gateway.log.since, []
    world.network.drop = 0.1
    for _ in range(3):
        (old,) = world.nodes(Gateway)
        requests += [await world.request(words(2, n), 3) for n in range(10)]
        new = world.gateway()
        await asyncio.sleep(20)
        old.kill()
    assert all(request.summary(new) == request.summary() for request in requests)
    assert new.service.log.since == since


@simulated
async def test_a_gateway_that_was_cut_off_says_so_and_then_catches_up():
    world, _ = await fleet({})
    away = world.gateway()
    await world.ready()
    away.is_up = False
    request = await world.request(words(2), 200)
    assert request.summary(away) is None
    assert "NATS" in coverage(away.service, Client(), only_stalls=False)["not_known"][0]
    away.is_up = True
    await asyncio.sleep(1)
    assert request.summary(away) == request.summary()
    assert coverage(away.service, Client(), only_stalls=False)["not_known"] == []


@simulated
async def test_a_gateway_that_starts_alone_does_not_claim_the_time_before():
    world, _ = await fleet({})
    request = await world.request(words(2), 3)
    world.nodes(Gateway)[0].kill()
    new = world.gateway()
    await world.ready()
    assert request.summary(new) is None
    assert new.service.log.known_since(everybody, only_stalls=True) > request.summary().as_of


def summary(number, tenant, is_stalled=False, at=None):
    at, stall = at or time.time(), Stall(0, 100, [Loss("bus", None, 100)])
    stalls = [RequestStall(stall, "g", "")] * is_stalled
    return RequestSummary(f"r{number}", 1, "t", "g", tenant, "", "", at, at, stalls=stalls)


def test_a_flood_pushes_out_neither_another_key_nor_a_stall_and_its_loss_is_stated(monkeypatch):
    monkeypatch.setattr(request_log, "MOST_BYTES", 100_000)
    log = RequestLog()
    began = log.since
    for entry in (summary("polite", "b"), summary("slow", "a", is_stalled=True)):
        log.add(entry)
    flood = [summary(n, "a", at=began + n) for n in range(1000)]
    for entry in flood:
        log.add(entry)
    log.trim()
    assert log.find("rpolite", everybody, 1)
    assert list(log.stalled) == ["rslow"]
    since = log.known_since("a".__eq__, only_stalls=False)
    assert began + 800 < since < began + 900
    assert all(bool(log.find(e.id, everybody, 1)) == (e.as_of > since) for e in flood)
    assert log.known_since("b".__eq__, False) == log.known_since(everybody, True) == began


def test_the_oldest_go_first_though_a_copy_brings_them_last(monkeypatch):
    monkeypatch.setattr(request_log, "MOST_BYTES", 100_000)
    log, now = RequestLog(), time.time()
    log.since = now - 2000
    for entry in (summary("new", "a"), *(summary(n, "a", at=now - 1000 + n) for n in range(900))):
        log.add(entry)
    log.trim()
    assert log.find("rnew", everybody, 1)
    assert log.known_since(everybody, only_stalls=False) < now - 150


def test_a_day_is_kept():
    log, now = RequestLog(), time.time()
    log.since = now - 48 * 3600
    for hours in (25, 23):
        log.add(summary(hours, "a", is_stalled=True, at=now - hours * 3600))
    log.trim()
    assert list(log.stalled) == ["r23"]
    assert log.known_since(everybody, False) == pytest.approx(now - 24 * 3600, abs=600)


@pytest.mark.parametrize(
    ("pasted", "found"),
    [
        (f" {REQUEST}\r\n", REQUEST),
        (f'"id": "{REQUEST}",', REQUEST),
        (f"X-Request-Id: {REQUEST.upper()}", REQUEST),
        (f"\ufeff\u200b“{REQUEST}”.", REQUEST),
        (f"failed: status=400 request={REQUEST} trace={TRACE}", REQUEST),
        ("resp_" + REQUEST[-24:], "resp_" + REQUEST[-24:]),
        (f"x-trace-id:{TRACE.upper()}", TRACE),
        (f"traceparent: 00-{TRACE}-b7ad6b7169203331-01", TRACE),
        (f"http://127.0.0.1:16686/trace/{TRACE}?uiFind=1", TRACE),
        ("0c5f1e9a-7b3d-48c2-a6e4-d0917f82b3c5", TRACE),
        (REQUEST[:-1], None),
        (TRACE[:-1], None),
        ("", None),
    ],
)
def test_an_id_is_found_as_people_paste_it(pasted, found):
    assert id_in(pasted) == found

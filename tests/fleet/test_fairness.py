"""Shares of the slots and of the pages, with real services on a simulated clock."""

import asyncio
import contextlib
import random
import sys
from collections import Counter

import pytest
from msgspec.structs import replace

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.observability.recorder import Recorder
from bellpull.gateway.errors import ApiError
from bellpull.gateway.limits.context import Client
from bellpull_schemas.messages import Lookups
from tests.support.simulation import fleet, running, simulated
from tests.support.toy import words

FOUR_SLOTS = {"config": SchedulerConfig(4), "costs": (0.005, 0.001)}


async def all_whole(*requests):
    for request in await asyncio.gather(*requests):
        assert request.error is None
        request.check()


@pytest.mark.parametrize("other", ["a", "b"])
@simulated
async def test_a_request_with_every_slot_gives_one_up_and_keeps_its_texts(other):
    world, (node,) = await fleet(FOUR_SLOTS)
    hog = world.request(words(100), 300, n=4, tenant="a")
    await asyncio.sleep(1)
    short = world.request(words(20, 1), 8, tenant=other)
    await all_whole(short, hog)
    assert short.first_token_s < 0.1
    assert (world.metric("yields_total"), world.metric("recoveries_total")) == (1, 0)
    # The one that yielded read no more than its last page again.
    assert node.service.instance.scheduler.rows <= (100 + 4 * 299) + (20 + 7) + 16
    assert hog.state.totals().cached_tokens == 0


@pytest.mark.parametrize("has_begun", [False, True])
@simulated
async def test_the_lookups_of_an_attempt_that_yields_count(has_begun, monkeypatch):
    end = Recorder.end
    monkeypatch.setattr(Recorder, "end", lambda *a: replace(end(*a), lookups=Lookups(1)))
    world, _ = await fleet(FOUR_SLOTS)
    hog = world.request(words(500), 300, n=4)
    await asyncio.sleep(1 if has_begun else 0.05)
    assert bool(hog.times) == has_begun
    await all_whole(world.request(words(20, 1), 8), hog)
    assert (world.metric("yields_total"), hog.state.totals().lookups.hits) == (1, 5)


@simulated
async def test_keys_get_equal_shares_however_they_ask_and_so_do_a_keys_requests():
    world, (node,) = await fleet({"config": SchedulerConfig(12)})
    many = [world.request(words(5, n), 900, tenant="a") for n in range(20)]
    await asyncio.sleep(0.3)
    wide = [world.request(words(5, n), 900, n=50, tenant="b") for n in range(2)]
    await asyncio.sleep(0.3)
    modest = world.request(words(5), 900, n=2, tenant="c")
    await asyncio.sleep(0.8)
    held = Counter(running(node))
    assert sum(held[request.name] for request in many) == 5
    assert sorted(held[request.name] for request in wide) == [2, 3]
    assert held[modest.name] == 2


@simulated
async def test_a_stream_within_its_share_never_pauses():
    world, _ = await fleet(FOUR_SLOTS)
    chat = world.request(words(5), 600, tenant="b")
    for n in range(40):
        world.request(words(5, n), 500, n=1 + n % 3, tenant="a")
    await all_whole(chat)
    assert chat.longest_gap_s < 0.05


@pytest.mark.parametrize("waiting", [0, 100])
@pytest.mark.parametrize("tenants", [1, 200])
@simulated
async def test_a_short_request_gets_a_turn_among_equals(waiting, tenants):
    world, _ = await fleet(FOUR_SLOTS)
    for n in range(4 + waiting):
        world.request(words(5, n), 4000, tenant=str(n % tenants))
    await asyncio.sleep(3)
    short = world.request(words(20), 8, tenant=str(199 % tenants))
    await all_whole(short)
    assert short.first_token_s < 1


@pytest.mark.parametrize("has_room", [True, False])
@simulated
async def test_long_requests_take_turns_while_the_pool_can_keep_their_pages(has_room):
    world, (node,) = await fleet({**FOUR_SLOTS, "kv_tokens": 1 << 16 if has_room else 2000})
    requests = [world.request(words(300, n), 370) for n in range(8)]
    await all_whole(*requests)
    assert (max(r.times[0] for r in requests) < min(r.times[-1] for r in requests)) == has_room
    assert node.service.instance.scheduler.rows < (1.05 if has_room else 1.2) * 8 * (300 + 369)


@simulated
async def test_replies_that_will_soon_end_are_left_to():
    world, _ = await fleet({"config": SchedulerConfig(4)})
    await all_whole(*(world.request(words(5, n), 128) for n in range(12)))
    assert world.metric("yields_total") == 0


@simulated
async def test_a_keys_limit_on_sequences_holds_across_engines_and_blocks_nobody():
    world, nodes = await fleet(FOUR_SLOTS, FOUR_SLOTS)
    limited = [world.request(words(5), 60, n=4, tenant="a", max_sequences=3) for _ in range(2)]
    free = world.request(words(5), 60, n=5, tenant="b")
    seen = Counter()
    while not all(request.task.done() for request in limited):
        await asyncio.sleep(0.02)
        seen[sum(name != free.name for node in nodes for name in running(node))] += 1
    await all_whole(*limited, free)
    assert max(seen) == 3
    assert free.times[-1] < 1 + free.began


@simulated
async def test_the_queue_is_bounded_in_sequences():
    world, _ = await fleet({"config": SchedulerConfig(1)}, max_queue=16)
    flood = [world.request(words(5), 500, n=100, tenant="a") for _ in range(5)]
    polite = world.request(words(5), 5, tenant="b")
    await all_whole(polite)
    assert [r.error and r.error.status for r in flood] == [None, None, 429, 429, 429]
    assert "128 sequences are waiting" in flood[-1].error.message


async def cost_of_waiting(requests):
    """Bytes on the bus and calls of functions, in three seconds in which nothing ends."""
    world, _ = await fleet({"config": SchedulerConfig(1), "costs": (1000, 0)}, max_queue=10_000)
    waiting = [world.request(words(5), 500, n=20) for _ in range(requests)]
    await asyncio.sleep(5)
    sent, calls = len(world.network.log), [0]
    sys.setprofile(lambda *_: calls.append(0))
    await asyncio.sleep(3)
    sys.setprofile(None)
    sent_bytes = sum(size for *_, size in world.network.log[sent:])
    for request in waiting:
        request.leave()
    for node in list(world.network.nodes):
        node.kill()
    await asyncio.gather(*waiting)
    return sent_bytes, len(calls)


@simulated
async def test_waiting_work_costs_nothing_per_tick():
    few, many = await cost_of_waiting(40), await cost_of_waiting(400)
    assert many == pytest.approx(few, rel=0.05)


@simulated
async def test_large_submissions_are_metered_onto_the_bus_and_others_pass(monkeypatch):
    monkeypatch.setattr("bellpull.gateway.attempts.submit_queue.BYTES_PER_TICK", 2000)
    world, _ = await fleet({"config": SchedulerConfig(16), "costs": (0.001, 0)})
    large = [world.request(words(1500, n), 1, tenant="a") for n in range(8)]
    small = world.request(words(5), 1, tenant="b")
    await all_whole(*large, small)
    assert small.first_token_s < 0.1
    assert large[-1].first_token_s > 1.5


@pytest.mark.parametrize("other", ["a", "b"])
@simulated
async def test_a_small_request_gets_pages_from_those_that_fill_the_pool(other):
    world, _ = await fleet(
        {"config": SchedulerConfig(8), "kv_tokens": 1600, "costs": (0.01, 0.0001)}
    )
    hogs = [world.request(words(480, n), 300, tenant="a") for n in range(5)]
    await asyncio.sleep(0.5)
    small = world.request(words(90), 20, tenant=other)
    await all_whole(small, *hogs)
    assert small.times[-1] - small.began < 0.5


@simulated
async def test_a_large_request_is_not_overtaken_for_ever():
    world, _ = await fleet({"config": SchedulerConfig(4), "kv_tokens": 800})
    world.request(words(20), 40, tenant="b")
    large = world.request(words(780), 5, tenant="a")
    for n in range(100):
        world.request(words(20, n), 40, tenant="b")
        await asyncio.sleep(0.2)
        if large.task.done():
            break
    await all_whole(large)
    assert large.first_token_s < 5


@simulated
async def test_keys_take_turns_at_reading_prompts():
    world, _ = await fleet({"config": SchedulerConfig(16)})
    for n, length in enumerate([4000, *[900] * 10]):
        world.request(words(length, n), 1, tenant="a")
    other = world.request(words(1000, 99), 1, tenant="b")
    await all_whole(other)
    assert other.first_token_s < 5  # all the shorter ones would take 9 s


@simulated
async def test_a_draining_engine_finishes_what_has_yielded_if_nobody_else_can():
    world, (old,) = await fleet({"config": SchedulerConfig(1), "fingerprint": "old-a"})
    requests = [world.request(words(5, n), 400) for n in range(2)]
    await asyncio.sleep(1.5)
    assert all(request.times for request in requests)
    world.engine(fingerprint="new-a")
    await old.service.drain(60)
    old.service.close()
    await all_whole(*requests)
    assert [request.state.fingerprints for request in requests] == [["old-a"]] * 2


@simulated
async def test_a_short_request_gets_a_turn_after_a_failover_and_beside_long_prompts():
    world, (old,) = await fleet(FOUR_SLOTS)
    for n in range(4):
        world.request(words(1000, n), 4000, tenant=str(n))
    await asyncio.sleep(0.5)
    during_prompts = await world.request(words(20), 8, tenant="new")
    await asyncio.sleep(5)
    world.engine(**FOUR_SLOTS)
    old.kill()
    await asyncio.sleep(8)
    after_failover = await world.request(words(20), 8, tenant="new")
    assert max(during_prompts.first_token_s, after_failover.first_token_s) < 2


@pytest.mark.parametrize("kv_tokens", [5600, 1 << 14])
@simulated
async def test_a_batch_of_long_prompts_is_not_read_twice(kv_tokens):
    """All of them together would fit neither pool."""
    world, (node,) = await fleet({**FOUR_SLOTS, "kv_tokens": kv_tokens})
    await all_whole(*(world.request(words(1000, n), 300, tenant=str(n % 7)) for n in range(16)))
    assert node.service.instance.scheduler.rows < 1.05 * 16 * 1299


@pytest.mark.parametrize("seed", range(24))
@simulated
async def test_everybody_finishes_in_a_tight_pool(seed):
    """With shared prefixes and siblings, preempting a sequence may free next to nothing."""
    rng = random.Random(seed)
    layers = rng.choice([(0, False), (0, False), (64, False), (0, True)])
    world, _ = await fleet(
        {"config": SchedulerConfig(rng.choice([2, 4, 8])), "kv_tokens": 512, "layers": layers}
    )
    requests = []
    for n in range(rng.randint(3, 9)):
        prompt = words(rng.choice([20, 100, 250, 400]), rng.randrange(2)) + words(5, n)
        options = {"n": rng.choice([1, 2, 3]), "tenant": rng.choice("ab")}
        requests.append(world.request(prompt, rng.choice([10, 40, 80]), **options))
        await asyncio.sleep(rng.random() / 3)
    await all_whole(*requests)


@simulated
async def test_new_prompts_do_not_starve_a_key_that_has_used_its_tokens_up():
    world, _ = await fleet(FOUR_SLOTS)
    ledger, admitted = world.first_gateway.ledger, []
    ledger._limit_of = lambda tenant: 6000
    paused = world.request(words(10), 300, tenant="a")
    await asyncio.sleep(0.2)
    ledger.spend("a", 6100)
    for n in range(20):
        await asyncio.sleep(1)
        with contextlib.suppress(ApiError):
            ledger.admit(Client("a", "a"), 120)
            admitted.append(world.request(words(120, n), 10, tenant="a"))
    assert 5 < len(admitted) < 20
    assert all(request.task.done() for request in (paused, *admitted[:-1]))

"""When pages are read and written, with the real engine on the simulated clock."""

import asyncio

import pytest

from bellpull.engine.config import SchedulerConfig
from tests.support.rig import check_pools
from tests.support.simulation import fleet, simulated
from tests.support.toy import solo, words
from tests.support.toy_stages import add_stage, split_fleet
from tests.support.toy_store import ToyStore

PROMPT = words(2000)
TURN_TWO = PROMPT + solo(PROMPT, 100) + words(10, 1)
COLD_S = 2.1
KINDS = {"full attention": (0, False), "sliding": (100, False), "recurrent": (0, True)}


async def ask(store, prompt, tokens=3, engine=(), **options):
    """Of a new engine. Returns the request, and the prompt rows that were computed."""
    world, (node,) = await fleet({"store": store, **dict(engine)})
    request = await world.request(prompt, tokens, **options)
    await node.service.drain(30)
    request.check()
    assert request.error is None
    check_pools(node.service.instance.scheduler)
    return request, node.service.instance.scheduler.rows - (tokens - 1)


async def filled(**engine):
    store = ToyStore()
    await ask(store, PROMPT, 100, engine)
    return store


@pytest.mark.parametrize("layers", KINDS.values(), ids=KINDS)
@simulated
async def test_another_engine_goes_on_from_the_reply_or_from_the_prompt(layers):
    store = await filled(layers=layers)
    for prompt in (TURN_TWO, PROMPT[:-5] + words(20, 2)):
        request, rows = await ask(store, prompt, engine={"layers": layers})
        assert rows <= 48
        assert request.first_token_s < COLD_S / 10


@pytest.mark.parametrize("layers", KINDS.values(), ids=KINDS)
@simulated
async def test_a_stream_that_loses_a_stage_does_not_compute_its_prompt_again(layers):
    world, engine, (stage, _) = await split_fleet(spares=1, layers=layers, store=ToyStore())
    request = world.request(PROMPT, 200)
    while len(request.times) < 20:
        await asyncio.sleep(0.05)
    stage.kill()
    await request
    request.check()
    assert engine.service.instance.scheduler.rows < len(PROMPT) + 200 + 64


@simulated
async def test_pages_are_read_after_a_stage_with_larger_ones_takes_over():
    world, engine, (stage,) = await split_fleet(store=ToyStore())
    for prompt in (words(10), PROMPT):
        spare = add_stage(world, numerics="b")
        await world.request(prompt, 3)
        await asyncio.sleep(5)
        stage.kill()
        await asyncio.sleep(5)
        stage = spare
    before = engine.service.instance.scheduler.rows
    (await world.request(PROMPT, 3)).check()
    assert engine.service.instance.scheduler.rows - before < 48


@pytest.mark.parametrize(
    "other", [{"tenant": "b"}, {"engine": {"fingerprint": "w-b"}}], ids=["key", "numerics"]
)
@simulated
async def test_pages_are_not_shared_with_another(other):
    store = await filled()
    assert (await ask(store, TURN_TWO, **other))[1] == len(TURN_TWO)
    assert store.reads == 0


@simulated
async def test_what_is_stored_is_not_written_again_and_replies_share_one_read():
    store = await filled()
    assert store.writes == (2000 + 100 - 1) // 16
    await ask(store, PROMPT, n=4)
    assert (store.writes, store.reads) == (len(store.entries), (2000 - 1) // 16)


@simulated
async def test_a_damaged_page_costs_the_pages_after_it():
    store = await filled()
    store.entries[list(store.entries)[100]] = b""
    assert (await ask(store, TURN_TWO))[1] == len(TURN_TWO) - 100 * 16


@pytest.mark.parametrize(("fault", "asked_pages"), [({"answer_s": 100}, 0), ({"entry_s": 1}, 16)])
@simulated
async def test_a_store_that_hangs_costs_one_wait_which_is_explained(
    fault, asked_pages, monkeypatch
):
    """The wait is half a second more than computing the pages that were asked for would take."""
    monkeypatch.setattr("bellpull.engine.store.transfers.BATCH_BYTES", 8 * 128)
    store = await filled()
    vars(store).update(fault)
    world, _ = await fleet({"store": store})
    first = await world.request(PROMPT, 1)
    second = await world.request(words(2000, 3), 1)
    wait_s = 0.5 + COLD_S * asked_pages * 16 / len(PROMPT)
    assert first.first_token_s < COLD_S + wait_s + 0.1
    assert first.lost_s()["page_store", None] == pytest.approx(wait_s, abs=0.1)
    assert second.first_token_s < COLD_S + 0.05


@simulated
async def test_a_store_that_is_slower_than_computing_is_left(monkeypatch):
    monkeypatch.setattr("bellpull.engine.store.transfers.BATCH_BYTES", 8 * 128)
    store = await filled()
    store.entry_s = 4 * 16 * 0.001  # and two are read at a time
    request, _ = await ask(store, PROMPT)
    assert store.reads == 16
    assert request.first_token_s < COLD_S + 0.3


@simulated
async def test_reading_takes_no_pages_from_a_running_reply():
    store = await filled()
    small = {"store": store, "kv_tokens": 2400, "config": SchedulerConfig(4)}
    world, (node,) = await fleet(small)
    running = world.request(words(1000, 5), 100)
    await asyncio.sleep(0.1)
    for request in (await world.request(PROMPT, 3), await running):
        request.check()
    assert node.service.instance.scheduler.kv_cache.preemptions == 0
    assert store.reads == (2000 - 1) // 16


@simulated
async def test_a_long_reply_to_a_short_prompt_is_stored_from_its_first_page():
    store, prompt = ToyStore(), words(20)
    await ask(store, prompt, 200)
    assert (await ask(store, prompt + solo(prompt, 200)))[1] <= 16


@simulated
async def test_writing_waits_for_a_pause_once_it_has_had_its_share(monkeypatch):
    """Here an export takes a stage as long as a whole window does."""
    monkeypatch.setattr("bellpull.engine.store.transfers.BATCH_BYTES", 128)
    store = ToyStore()
    without, with_store = [(await ask(own, PROMPT, 400))[0] for own in (None, store)]
    decoding_s = [request.times[-1] - request.times[0] for request in (without, with_store)]
    assert decoding_s[0] < decoding_s[1] < 1.03 * decoding_s[0]
    assert store.writes == (2000 + 400 - 1) // 16


@simulated
async def test_a_burst_of_reads_takes_turns_and_all_of_them_hit(monkeypatch):
    monkeypatch.setattr("bellpull.engine.store.transfers.BATCH_BYTES", 4 * 128)
    store, prompts = ToyStore(), [words(500, seed) for seed in range(16)]
    config = SchedulerConfig(16, 2, 2, is_remote=True)
    world, engine, _ = await split_fleet(config=config, kv_tokens=1 << 14, store=store)
    await asyncio.gather(*(world.request(prompt, 1) for prompt in prompts))
    await engine.service.drain(60)
    world, engine, _ = await split_fleet(config=config, kv_tokens=1 << 14, store=store)
    flights, most = engine.executor._flights, 0
    requests = [world.request(prompt, 1) for prompt in prompts]
    while not all(request.task.done() for request in requests):
        most = max(most, sum(bool(flight.window.imports) for flight in flights.values()))
        await asyncio.sleep(0.002)
    assert most == 3
    assert engine.service.instance.scheduler.rows == 16 * (500 % 16)


@simulated
async def test_one_damaged_page_has_all_after_it_written_again():
    store = await filled()
    store.entries = dict.fromkeys(store.entries, b"")
    assert [(await ask(store, PROMPT))[1] for _ in range(2)] == [2000, 16]

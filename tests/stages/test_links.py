"""The time that windows spend between processes: measured, hidden, and named when it is lost."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.executor.clocks import ClockOffset
from bellpull.engine.executor.visits import join
from bellpull_schemas import codec
from bellpull_schemas.stages import StageMasks, Visit
from bellpull_schemas.window import NO_TOKEN, Masks, Output, StageTiming, Window, WindowResult
from tests.support.simulation import simulated
from tests.support.toy import words
from tests.support.toy_stages import split_fleet

DELAY_S = 0.005
# A row costs as much as reading the weights, or next to nothing.
DEAR_ROWS, CHEAP_ROWS = (0.001, 0.001), (0.05, 0.0001)


def split(slots, groups=2, chooses_groups=False):
    return SchedulerConfig(slots, groups, 2, is_remote=True, chooses_groups=chooses_groups)


async def tokens_per_s(config, costs, delay_s, clients):
    world, engine, (stage,) = await split_fleet(config=config, costs=costs, kv_tokens=1 << 14)
    stage.hop_s = delay_s
    requests = [world.request(words(3, seed), 150) for seed in range(clients)]
    await asyncio.gather(*requests)
    for request in requests:
        request.check()
    seconds = max(request.times[-1] for request in requests) - requests[0].began
    return 150 * clients / seconds, engine.service.instance.scheduler.slots.groups


@simulated
async def test_more_groups_than_stages_hide_a_delay_and_the_engine_chooses_them():
    undelayed, _ = await tokens_per_s(split(16), DEAR_ROWS, 0, 16)
    two, _ = await tokens_per_s(split(16), DEAR_ROWS, DELAY_S, 16)
    fixed = [(await tokens_per_s(split(16, n), DEAR_ROWS, DELAY_S, 16))[0] for n in (4, 8)]
    chosen, groups = await tokens_per_s(split(16, chooses_groups=True), DEAR_ROWS, DELAY_S, 16)
    assert two < 0.7 * undelayed
    assert groups > 2
    assert chosen > max(1.25 * two, 0.95 * max(fixed))


@pytest.mark.parametrize(("costs", "delay_s"), [(CHEAP_ROWS, DELAY_S), (DEAR_ROWS, 0)])
@simulated
async def test_groups_are_not_added_where_they_would_only_read_the_weights_again(costs, delay_s):
    assert (await tokens_per_s(split(16, chooses_groups=True), costs, delay_s, 16))[1] == 2


@simulated
async def test_a_long_prompt_keeps_both_stages_busy_across_a_delay():
    world, _, (stage,) = await split_fleet(config=SchedulerConfig(4, 2, 2, 16, is_remote=True))
    stage.hop_s = DELAY_S
    request = await world.request(words(1600), 1)
    assert request.first_token_s < 1.06 * 100 * (0.01 + 16 * 0.001)


@simulated
async def test_a_slow_link_is_the_cause_and_names_both_stages():
    world, _, (first, second) = await split_fleet("cpu,remote,remote")
    send = world.network.send

    def slow_between_them(sender, subject, data, headers):
        is_slow = sender is first and subject.endswith(second.service.id)
        world.network.hop_s = 0.03 if is_slow else 0.0002
        send(sender, subject, data, headers)

    world.network.send = slow_between_them
    request = await world.request(words(5), 50)
    await asyncio.sleep(0.1)
    (stall,) = request.stalls()
    loss = stall.losses[0]
    assert (loss.cause, loss.stage) == ("slow_link", 2)
    assert loss.link == f"stage 1 ({first.service.id}) to stage 2 ({second.service.id})"
    assert loss.lost_ms == pytest.approx(50 * 30, rel=0.1)


@simulated
async def test_a_narrow_link_gets_windows_that_leave_room_for_heartbeats():
    world, engine, _ = await split_fleet()
    loop, send, link = asyncio.get_running_loop(), world.network.send, SimpleNamespace(free=0)

    def narrow(sender, subject, data, headers):
        link.free = max(link.free, loop.time()) + len(data) / 400_000 + 1e-7
        loop.call_at(link.free, send, sender, subject, data, headers)

    world.network.send = narrow
    instance = engine.service.instance
    instance.model.remote = instance.model.remote._replace(row_bytes=2000)
    engine.executor.roster.new_epoch()
    await asyncio.sleep(3)
    assert engine.executor.bytes_per_s == pytest.approx(400_000, rel=0.05)
    await world.request(words(480), 1)
    assert instance.scheduler._next_window == 10  # two windows of 50 rows fill it for 0.5 s


@simulated
async def test_a_mask_that_may_have_been_lost_is_sent_again():
    world, engine, (stage,) = await split_fleet()
    masks, results = [], []
    stage.stages.send_masks = masks.append
    stage.stages.model.run = lambda window: WindowResult(window.id, [NO_TOKEN])
    engine.stages.model.run = stage.stages.model.run
    engine.executor.start(results.extend)
    send = world.network.send
    world.network.send = lambda *sent: isinstance(codec.decode(sent[2]), StageMasks) or send(*sent)
    engine.executor.send_masks(Masks(7, 3, [b"1"]))
    world.network.send = send
    engine.executor.submit(Window(0, outputs=[Output(7, 0, 3)]))
    await asyncio.sleep(0.2)
    assert (len(results), masks) == (1, [Masks(7, 3, [b"1"])])


def test_a_clocks_offset_comes_from_the_quickest_round_trip():
    clock = ClockOffset()
    for asked, there_s, back_s in ((1, 0.2, 0.001), (2, 0.001, 0.001), (3, 0.001, 0.5)):
        clock.add(asked, asked + there_s + 42, asked + there_s + back_s)
    assert clock.ahead_s == pytest.approx(42)


seconds = st.floats(0, 0.1)


@given(
    st.lists(st.tuples(st.booleans(), seconds, seconds, st.floats(-1, 1)), min_size=1, max_size=5)
)
def test_a_windows_times_stay_in_order_however_wrong_the_offsets_are(hops):
    at, visits, offsets = 100.0, [], []
    for is_remote, link_s, work_s, error_s in hops:
        there = at + link_s + 5 * is_remote
        timing = StageTiming(there, there, there, there, there + work_s, work_s)
        visits.append(Visit(WindowResult(0, timings=[timing]), there, there + work_s))
        offsets.append(5 + error_s if is_remote else None)
        at += link_s + work_s
    result = join(visits, offsets, 100.0, at, at)
    times = [100.0, *(t for timing in result.timings for t in (timing.rung, timing.finished)), at]
    assert times == pytest.approx(sorted(times), abs=1e-9)
    assert [t.finished - t.answered for t in result.timings] == pytest.approx(
        [work_s for _, _, work_s, _ in hops], abs=1e-9
    )

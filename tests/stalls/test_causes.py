"""Each cause is provoked on a simulated clock, where the time really lost is known exactly.

The services see only recorded times, never what was injected.
"""

import asyncio

import pytest

from bellpull.allocator.policy import SlotPolicy
from bellpull.engine.config import SchedulerConfig
from tests.support.simulation import World, simulate, stalled
from tests.support.toy import words

TWO_STAGES = SchedulerConfig(4, 2, 2)


async def stack(config=TWO_STAGES, policy=SlotPolicy.SPREAD, **engine):
    world = World()
    node = world.engine(config, **engine)
    world.allocator(policy)
    world.gateway()
    await world.ready()
    return world, node


async def seconds(request):
    await request
    await asyncio.sleep(0.1)  # for its last stall to arrive
    request.check()
    return request.times[-1] - request.began


def assert_named(request, blame, really_lost_s):
    lost = request.lost_s()
    assert max(lost, key=lost.get, default=None) == blame
    assert 0.8 * really_lost_s <= lost[blame] <= 1.2 * really_lost_s


@pytest.mark.parametrize("clients", [1, 2])
@pytest.mark.parametrize("from_the_start", [False, True])
@pytest.mark.parametrize(
    ("delay", "blame"),
    [
        (("doorbell", 0), ("late_doorbell", 0)),
        (("doorbell", 1), ("late_doorbell", 1)),
        (("doorbell", None), ("late_doorbell", None)),
        (("work", 0), ("slow_stage", 0)),
        (("work", 1), ("slow_stage", 1)),
        (("handoff", 1), ("handoff_wait", 1)),
        (("descheduled", 1), ("starved_cpu", 1)),
        (("scheduler", None), ("unexplained", None)),
    ],
)
def test_half_speed_is_named_and_measured(delay, blame, from_the_start, clients):
    async def main():
        world, node = await stack()

        def start():
            return [world.request(words(1, n), 150) for n in range(clients)]

        usual_s = await seconds(start()[-1])
        requests = start()
        await asyncio.sleep(0 if from_the_start else 0.5)
        node.stages.delays[delay] = 0.02
        assert_named(requests[-1], blame, await seconds(requests[-1]) - usual_s)

    simulate(main())


@pytest.mark.parametrize(("clients", "tokens"), [(1, 100), (4, 100), (1, 1500)])
def test_the_very_first_requests_are_held_to_the_warm_ups_standard(clients, tokens):
    async def main():
        world, node = await stack(SchedulerConfig(4))
        node.stages.delays["work", 0] = 0.02
        requests = [world.request(words(1, n), tokens) for n in range(clients)]
        await seconds(requests[0])
        assert_named(requests[0], ("slow_stage", 0), 0.02 * tokens)

    simulate(main())


def test_two_groups_at_half_speed_behind_a_lopsided_split():
    async def main():
        world, _ = await stack(costs=(0.001, 0), extra={("work", 1): 0.018})
        alone = world.request(words(1), 100)
        alone_s = await seconds(alone)
        pair = [world.request(words(1, n), 100) for n in range(2)]
        assert_named(pair[1], ("slow_stage", 1), await seconds(pair[1]) - alone_s)
        assert not alone.stalls()

    simulate(main())


def test_two_groups_at_half_speed_on_one_stage():
    async def main():
        world, _ = await stack(SchedulerConfig(4, 2, 1))
        alone_s = await seconds(world.request(words(1), 100))
        pair = [world.request(words(1, n), 100) for n in range(2)]
        assert_named(pair[1], ("uneven_groups", None), await seconds(pair[1]) - alone_s)

    simulate(main())


def test_a_prompt_that_waits_behind_many_others():
    async def main():
        world, _ = await stack(SchedulerConfig(8, window_tokens=64))
        alone_s = await seconds(world.request(words(4000, 9), 1))
        last = [world.request(words(4000, n), 1) for n in range(4)][-1]
        await asyncio.sleep(2)
        assert last.stalls()
        assert_named(last, ("another_prompt", None), await seconds(last) - alone_s)

    simulate(main())


def test_a_spell_is_listed_while_it_lasts():
    async def main():
        world, node = await stack()
        request = world.request(words(1), 1000)
        node.stages.delays["handoff", 1] = 0.02
        await asyncio.sleep(2)
        (stall,) = request.stalls()
        assert stall.duration_ms > 1200

    simulate(main())


def test_uneven_groups():
    async def main():
        world, _ = await stack(
            SchedulerConfig(4, 2, 2, regroup=False), SlotPolicy.LRU, costs=(0.002, 0.01)
        )
        pair = [world.request(words(1, n), 100) for n in range(2)]
        together_s = await seconds(pair[0])
        assert_named(pair[0], ("uneven_groups", None), together_s - 100 * 0.024)

    simulate(main())


@pytest.mark.parametrize("config", [SchedulerConfig(4), TWO_STAGES])
def test_another_requests_prompt(config):
    async def main():
        world, _ = await stack(config)
        usual_s = await seconds(world.request(words(1), 300))
        chat = world.request(words(1), 300)
        await asyncio.sleep(0.5)
        long = world.request(words(4000, 1), 1)
        assert_named(chat, ("another_prompt", None), await seconds(chat) - usual_s)
        assert not long.stalls()

    simulate(main())


def test_preemption_and_a_full_pool():
    async def main():
        world, _ = await stack(SchedulerConfig(4), kv_tokens=512, costs=(0.02, 0.0001))
        usual_s = await seconds(world.request(words(100, 9), 400))
        older, younger = (world.request(words(100, n), 400) for n in range(2))
        assert_named(younger, ("preemption", None), await seconds(younger) - usual_s)
        assert not older.stalls()
        world.request(words(400, 3), 100)
        late = world.request(words(400, 4), 1)
        assert_named(late, ("full_kv_pool", None), await seconds(late))

    simulate(main())


def test_the_bus():
    async def main():
        world, _ = await stack()
        request = world.request(words(1), 100)
        await asyncio.sleep(0.5)
        world.network.held_until = asyncio.get_running_loop().time() + 0.8
        await seconds(request)
        assert_named(request, ("bus", None), 0.8)

    simulate(main())


def test_no_free_slot():
    async def main():
        world, _ = await stack(SchedulerConfig(1))
        first, second = (world.request(words(1), 100) for _ in range(2))
        await seconds(second)
        assert_named(second, ("no_free_slot", None), await seconds(first))

    simulate(main())


@pytest.mark.parametrize("clients", [1, 2, 3, 4])
def test_sharing_the_stages_is_no_stall(clients):
    async def main():
        world, _ = await stack()
        requests = [world.request(words(10, n), 200 + 50 * n) for n in range(clients)]
        await seconds(requests[-1])
        await seconds(world.request(words(3000), 20))
        assert stalled(world.first_gateway) == []

    simulate(main())


@pytest.mark.parametrize("config", [SchedulerConfig(4), TWO_STAGES], ids=str)
@pytest.mark.parametrize(
    ("delay", "blame"), [(("work", 0), ("slow_stage", 0)), (("descheduled", 0), ("starved_cpu", 0))]
)
def test_windows_that_are_planned_ahead_lose_their_time_once(config, delay, blame):
    async def main():
        world, node = await stack(config, costs=(0.0008, 0))
        usual = world.request(words(1), 1000)
        usual_s = await seconds(usual)
        assert not usual.stalls()
        node.stages.delays[delay] = 0.002
        slow = world.request(words(1), 1000)
        assert_named(slow, blame, await seconds(slow) - usual_s)
        assert node.stages.planned_ahead > 1900

    simulate(main())

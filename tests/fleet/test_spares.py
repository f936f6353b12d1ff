"""Spare sequences use slots that would be idle, and nothing that anybody else wants."""

import asyncio
import random

import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.service import Engine
from tests.support.caller import Caller
from tests.support.simulation import World, simulate
from tests.support.toy import solo, words


async def started(*shapes, max_queue=256, seed=0, **engine):
    world = World(seed)
    world.allocator(max_queue=max_queue)
    for config in shapes:
        world.engine(config, **engine)
    await asyncio.sleep(0.3)
    return Caller.within(world)


def test_a_real_request_takes_a_spares_slot_at_once_and_the_spare_goes_on_later():
    async def main():
        caller = await started(SchedulerConfig(2))
        spares = caller.ask_for(2, words(30), 300, spare=True, ignore_eos=True)
        await asyncio.sleep(0.5)
        real = caller.ask(words(5, 1), 50, ignore_eos=True)
        await asyncio.sleep(0.05)
        assert real.tokens
        return await asyncio.gather(*spares)

    spares = simulate(main())
    assert sorted(len(spare.engines) for spare in spares) == [1, 2]
    assert [s.tokens for s in spares] == [solo(words(30), 300, 0, choice) for choice in (0, 1)]


def test_a_free_slot_is_used_before_a_spares():
    async def main():
        caller = await started(SchedulerConfig(4, 2, 2))
        spares = caller.ask_for(3, words(30), 100, spare=True, ignore_eos=True)
        await asyncio.sleep(0.5)
        await caller.ask(words(5, 1), 10)
        return await asyncio.gather(*spares)

    assert [len(spare.engines) for spare in simulate(main())] == [1, 1, 1]


def test_spares_wait_behind_later_requests_in_a_bounded_queue_of_their_own():
    async def main():
        caller = await started(SchedulerConfig(1), max_queue=1)
        caller.ask(words(5), 50, ignore_eos=True)
        queued, refused = (caller.ask(words(5, n), 5, spare=True) for n in (1, 2))
        later = await caller.ask(words(5, 3), 50, ignore_eos=True)
        assert (later.record.finish, queued.tokens) == ("length", [])
        assert (await queued).tokens
        assert (await refused).record is None

    simulate(main())


def test_a_draining_engine_hands_its_spares_over_at_once():
    async def main():
        caller = await started(SchedulerConfig(1))
        spare = caller.ask(words(5), 500, spare=True, ignore_eos=True)
        await asyncio.sleep(0.5)
        await caller.world.nodes(Engine)[0].service.drain(60)
        assert len(spare.tokens) < 100
        caller.world.engine()
        assert (await spare).tokens == solo(words(5), 500)

    simulate(main())


@pytest.mark.parametrize("seed", range(20))
def test_everybody_gets_their_text_in_a_crowd(seed):
    rng = random.Random(seed)

    async def main():
        caller = await started(
            SchedulerConfig(2), SchedulerConfig(4, 2, 2), seed=seed, kv_tokens=160
        )
        answers = []
        for _ in range(20):
            asked = (rng.choice([1, 3]), words(rng.randint(1, 60), rng.randrange(3)), 40)
            answers += caller.ask_for(*asked, spare=rng.random() < 0.5, ignore_eos=True)
            await asyncio.sleep(rng.choice([0, 0.0003, 0.1, 0.5]))
        return await asyncio.gather(*answers)

    for answer in simulate(main()):
        assert answer.tokens == solo(answer.submit.prompt, 40, 0, answer.choice)
        assert answer.submit.spare or len(answer.engines) == 1 + answer.yields

import asyncio
import random
import threading
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from bellpull.gateway.errors import ApiError
from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.context import CURRENT, Client, RequestContext
from bellpull.gateway.limits.offload import FairThreadPool
from tests.support.simulation import simulated


@asynccontextmanager
async def holding(budget, owner, amount=1):
    charge = await budget.take(owner, amount)
    try:
        yield
    finally:
        charge.release()


@simulated
async def test_owners_take_turns():
    budget, order = Budget(1, 1, "for it"), []

    async def use(owner):
        async with holding(budget, owner):
            order.append(owner)
            await asyncio.sleep(1)

    await asyncio.gather(*map(use, "aaaabbc"))
    assert "".join(order) == "aabcaba"


@simulated
async def test_too_many_waiting_are_refused_for_their_owner_alone():
    budget = Budget(1, 2, "for it", max_waiting=2)
    tasks = [asyncio.create_task(budget.take("a")) for _ in range(3)]
    await asyncio.sleep(0)
    with pytest.raises(ApiError, match="2 requests are waiting for it"):
        await budget.take("a")
    assert (await budget.take("b")).amount == 1
    assert [task.done() for task in tasks] == [True, False, False]


@pytest.mark.parametrize("seed", range(10))
@simulated
async def test_limits_hold_and_nothing_leaks_whoever_gives_up(seed):
    rng, budget, held = random.Random(seed), Budget(10, 25, "for it"), Counter()

    async def use(owner, amount):
        async with holding(budget, owner, amount):
            held[owner] += min(amount, 10)
            try:
                assert held[owner] <= 10
                assert held.total() <= 25
                await asyncio.sleep(rng.randrange(3))
            finally:
                held[owner] -= min(amount, 10)

    tasks = [asyncio.create_task(use(rng.choice("abcd"), rng.randint(1, 14))) for _ in range(80)]
    for task in rng.sample(tasks, 30):
        asyncio.get_running_loop().call_later(rng.randrange(10), task.cancel)
    await asyncio.wait(tasks)
    assert not any(task.exception() for task in tasks if not task.cancelled())
    for owner, amount in zip("abc", (10, 10, 5), strict=True):
        await budget.take(owner, amount)


async def test_one_owners_slow_work_never_fills_a_thread_pool():
    pool, go = FairThreadPool(2, "for it"), threading.Event()

    async def run(owner, work):
        CURRENT.set(RequestContext(Client(owner=owner)))
        return await pool.run(work)

    flood = [asyncio.create_task(run("a", go.wait)) for _ in range(5)]
    await asyncio.sleep(0)
    flood[0].cancel()  # its thread goes on, and must still count
    await asyncio.sleep(0.01)
    try:
        assert await asyncio.wait_for(run("b", lambda: "served"), 30) == "served"
    finally:
        go.set()
    assert await asyncio.gather(*flood[1:]) == [True] * 4

"""Engines on one machine divide its cores."""

import asyncio

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bellpull.bus.memory import MemoryBus
from bellpull.engine.core_sharing import SILENCE_TICKS, CoreSharing, Threads, divide
from bellpull_schemas.messages import CoreClaim
from testing.api import Api, C
from testing.core import Core
from testing.processes import wait_for

EIGHT = list(range(8))


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([(EIGHT, 8)], [8]),
        ([(EIGHT, 8)] * 3, [3, 3, 2]),
        ([(EIGHT, 8), (EIGHT, 0)], [8, 0]),
        ([(EIGHT, 8), (EIGHT, 2)], [6, 2]),  # a quota of two CPUs
        ([(EIGHT, 8), (EIGHT, 6, True)], [2, 6]),
        ([(EIGHT[:4], 4), (EIGHT[4:], 4)], [4, 4]),
        ([(EIGHT, 8), (EIGHT[:4], 4)], [4, 4]),
        ([([0, 1], 2)] * 3, [1, 1, 0]),
    ],
)
def test_cores_are_divided_evenly_among_those_who_can_use_them(claims, expected):
    named = [CoreClaim(f"e{index}", *claim) for index, claim in enumerate(claims)]
    assert list(divide(named).values()) == expected


@given(st.lists(st.tuples(st.sets(st.integers(0, 9)), st.integers(0, 9), st.booleans())))
def test_every_engine_makes_the_same_division_and_no_core_is_given_twice(wanted):
    claims = [CoreClaim(f"e{i}", sorted(cores), *rest) for i, (cores, *rest) in enumerate(wanted)]
    dealt = divide(claims)
    assert divide(claims[::-1]) == dealt
    assert sum(dealt.values()) <= len({core for claim in claims for core in claim.cores})
    assert all(dealt[claim.engine] <= min(claim.threads, len(claim.cores)) for claim in claims)


async def test_an_engine_has_every_core_again_when_its_neighbour_rests_or_dies():
    bus, shares = MemoryBus(), {}
    a, b = CoreSharing(bus, "a"), CoreSharing(bus, "b")
    a.start(Threads(8, EIGHT, False, lambda share: shares.update(a=share)))
    b.start(Threads(8, EIGHT, False, lambda share: shares.update(b=share)))

    async def after(action, *arguments):
        action(*arguments)
        await asyncio.sleep(0)
        return shares

    assert await after(a.set_busy, True) == {"a": 1}
    assert await after(b.set_busy, True) == {"a": 0.5, "b": 0.5}
    assert (await after(b.set_busy, False))["a"] == 1
    await after(b.set_busy, True)
    ticked = [(await after(a.tick))["a"] for _ in range(SILENCE_TICKS + 1)]
    assert ticked == [0.5] * SILENCE_TICKS + [1]


def test_no_share_of_the_threads_changes_a_bit(tiny):
    core, tokens = Core(tiny, threads=4, quantize="q8_0"), list(range(2, 60))
    whole = core.logits(tokens, [50, 7, 1])
    for share in (0.75, 0.01, 0.5):
        core.share.set(share)
        assert np.array_equal(core.logits(tokens, [50, 7, 1]), whole)


def test_two_real_engines_leave_threads_asleep_only_while_both_have_work(processes, smol_gguf):
    on_nats = ("--nats", processes.nats().address)
    model = ("-m", smol_gguf, "--batch", 1, "--threads", 0)
    engines = [processes.bellpull("engine", *on_nats, *model) for _ in range(2)]
    processes.bellpull("allocator", *on_nats)
    api = Api(processes.bellpull("gateway", *on_nats).ready())
    cores = int(engines[0].says(r"threads: (\d+)")[1])
    wait_for(lambda: len(api.get("/slots")) == 2, "both engines")

    def threads_at_work(stream):
        """Those of the stages that used the processor during some tokens."""

        def used():
            tasks = [t for engine in engines for t in psutil.Process(engine.popen.pid).threads()]
            stages = [t for t in tasks if psutil.Process(t.id).name().startswith("stage")]
            return np.array([task.user_time + task.system_time for task in stages])

        before = used()
        stream.wait_for_events(20)
        return np.count_nonzero(used() - before)

    first, second = (api.stream(C, prompt="a", ignore_eos=True).wait_for_events(3) for _ in "12")
    wait_for(lambda: threads_at_work(first) == cores, "one thread for each core")
    second.leave()
    wait_for(lambda: len(api.busy_slots()) == 1, "one engine to rest")
    wait_for(lambda: threads_at_work(first) == cores, "the other to take every core")

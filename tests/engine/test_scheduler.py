"""The scheduler and the pages, over a toy model whose cache is checked like a real one."""

import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bellpull.engine.pages import PagePool
from bellpull.engine.scheduler import Scheduler, Shape
from bellpull.engine.sequence import Drawn, Sequence, State
from bellpull_schemas.messages import Sampling
from tests.support.toy import EOS, ToyModel, solo, words


class Rig:
    def __init__(self, shape, pages=1000):
        self.pool = PagePool(pages)
        self.scheduler = Scheduler(shape, self.pool, frozenset([EOS]))
        self.model = ToyModel()
        self.flying = deque()
        self.plans = []
        self.reported = {}

    def add(
        self, prompt, tokens, slot=None, request=None, choice=0, tenant="", position=None, eos=False
    ):
        if slot is None:
            slot = next(n for n, s in enumerate(self.scheduler.slots) if not s.busy)
        number = len(self.reported)
        sequence = Sequence(
            *(("g", number), request or f"r{number}", choice, tenant, Sampling(ignore_eos=not eos)),
            *(list(prompt), len(prompt), len(prompt) + tokens, position or len(prompt), slot),
        )
        self.scheduler.add(sequence)
        self.reported[sequence] = []
        return sequence

    def launch(self):
        for plan in self.scheduler.plans():
            self.flying.append((plan, [Drawn(token, None) for token in self.model.run(plan)]))
            self.plans.append(plan)
        self.pool.check(s.pages for s in self.scheduler.sequences)
        assert self.flying or not self.scheduler.sequences, "stuck"

    def step(self):
        self.launch()
        if self.flying:
            for draw, drawn in self.scheduler.commit(*self.flying.popleft()):
                self.reported[draw.sequence].append(drawn.token)

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.sequences and not self.flying:
                assert self.pool.held == 0
                return
            self.step()
        raise AssertionError("no end")

    @property
    def rows(self):
        return sum(plan.rows for plan in self.plans)


@settings(max_examples=250)
@given(
    seed=st.integers(0, 2**32),
    layout=st.sampled_from(
        [(1, 1, 1), (4, 1, 1), (4, 2, 2), (6, 3, 2), (8, 4, 4), (4, 1, 3), (4, 2, 1)]
    ),
    pages=st.sampled_from([6, 7, 10, 20, 200]),
    window_tokens=st.sampled_from([1, 7, 16, 64]),
)
def test_every_sequence_gets_its_solo_tokens_under_any_load(seed, layout, pages, window_tokens):
    rng = random.Random(seed)
    rig = Rig(Shape(*layout, window_tokens), pages)
    expected = {}
    for number in range(25):
        prompt = words(rng.randint(0, 50), rng.randrange(3)) + words(
            rng.randint(1, 5), rng.random()
        )
        tokens, position = rng.randint(1, 40), rng.choice([1, *[len(prompt)] * 4])
        free = [n for n, slot in enumerate(rig.scheduler.slots) if not slot.busy]
        for choice, slot in enumerate(rng.sample(free, min(len(free), rng.choice([1, 1, 3])))):
            sequence = rig.add(
                prompt, tokens, slot, f"r{number}", choice, position=position, eos=True
            )
            expected[sequence] = prompt[position:] + solo(prompt, tokens, 0, choice, eos=True)
        for _ in range(rng.randrange(15)):
            rig.step()
            if rig.scheduler.sequences and rng.random() < 0.03:
                rig.scheduler.end(rng.choice(rig.scheduler.sequences), "cancelled")
    rig.finish()
    for sequence, tokens in expected.items():
        got = rig.reported[sequence]
        assert got == (tokens[: len(got)] if sequence.finish == "cancelled" else tokens)
    assert all(plan.rows - plan.decode_rows <= window_tokens for plan in rig.plans)


def test_full_pool_preempts_and_every_request_finishes():
    rig = Rig(Shape(4), pages=32)
    sequences = [rig.add(words(100, n), 200) for n in range(4)]
    rig.finish()
    assert rig.scheduler.memory.preemptions > 0
    assert [rig.reported[s] for s in sequences] == [solo(words(100, n), 200) for n in range(4)]


def test_one_request_may_use_the_whole_pool():
    rig = Rig(Shape(4), pages=8)
    sequences = [rig.add(words(127, n), 1) for n in range(2)] + [rig.add(words(1), 127)]
    rig.finish()
    assert [len(rig.reported[s]) for s in sequences] == [1, 1, 127]


def test_several_replies_read_the_prompt_once_and_start_together():
    rig = Rig(Shape(8, 2, 2))
    replies = [rig.add(words(300), 10, request="r", choice=n) for n in range(8)]
    while not rig.reported[replies[0]]:
        rig.step()
    assert [len(rig.reported[s]) for s in replies] == [1] * 8
    assert rig.pool.held == 19
    rig.finish()
    assert rig.rows == 300 + 8 * 9


def test_a_prefix_is_reused_within_a_tenant_only():
    rig = Rig(Shape(1))
    cached = []
    for tenant in ("a", "a", "b"):
        sequence = rig.add(words(100), 1, tenant=tenant)
        rig.finish()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 96, 0]


def test_prompts_that_arrive_together_share_their_prefix():
    rig = Rig(Shape(4))
    for n in range(4):
        rig.add(words(640) + words(10, n + 1), 1)
    rig.finish()
    assert rig.rows < 640 + 4 * 10 + 6 * 16


def test_the_oldest_cached_prefix_is_evicted_first_and_from_its_end():
    rig = Rig(Shape(1), pages=10)
    for seed, length in ((1, 64), (2, 64), (3, 64)):
        rig.add(words(length, seed), 1)
        rig.finish()
    first = rig.add(words(64, 1), 1)
    rig.finish()
    assert first.cached_tokens == 32


@pytest.mark.parametrize("slots", [[1], [0, 3], [1, 3]])
def test_a_window_has_no_row_for_an_idle_slot(slots):
    rig = Rig(Shape(4, 2, 2))
    for slot in slots:
        rig.add(words(5, slot), 20, slot)
    rig.finish()
    assert rig.rows == len(slots) * (5 + 19)


def test_chunks_follow_each_other_while_another_group_decodes():
    rig = Rig(Shape(6, 3, 3, window_tokens=64))
    chat = rig.add(words(5), 500, slot=0)
    rig.step()
    long = rig.add(words(1000, 1), 1, slot=2)
    most_in_flight = steps = 0
    while long.state is not State.DONE:
        rig.launch()
        most_in_flight = max(most_in_flight, sum(p.group == 1 for p, _ in rig.flying))
        rig.step()
        steps += 1
    assert most_in_flight >= 2
    assert len(rig.reported[chat]) >= steps // 4
    assert max(plan.rows for plan in rig.plans) == 16


def test_a_short_prompt_does_not_wait_for_a_long_one():
    rig = Rig(Shape(2))
    rig.add(words(4000), 1)
    short = rig.add(words(20, 1), 5)
    rig.step()
    assert len(rig.reported[short]) == 1


@pytest.mark.parametrize(("regroup", "groups"), [(True, {0, 1}), (False, {0})])
def test_a_departure_moves_a_sequence_to_the_idle_group(regroup, groups):
    rig = Rig(Shape(4, 2, 2, regroup=regroup))
    stayers = [rig.add(words(5, slot), 50, slot) for slot in (0, 1)]
    rig.add(words(5), 3, slot=2)
    for _ in range(12):
        rig.step()
    assert {rig.scheduler.group_of(s.slot) for s in stayers} == groups
    rig.finish()
    assert [rig.reported[s] for s in stayers] == [solo(words(5, slot), 50) for slot in (0, 1)]


@pytest.mark.parametrize(("is_short", "page"), [(False, 1), (True, 0)])
def test_the_cache_stops_growing_when_memory_is_short(is_short, page):
    pool = PagePool(10, lambda: is_short)
    pool.publish(pool.take(), b"hash")
    pool.release([0])
    assert pool.take() == page

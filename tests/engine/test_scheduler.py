"""The scheduler and the pages, over a toy model whose cache is checked like a real one."""

import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.pages import PagePool
from tests.support.rig import Rig
from tests.support.toy import solo, words


def test_full_pool_preempts_and_every_request_finishes():
    rig = Rig(SchedulerConfig(4), pages=32)
    sequences = [rig.add(words(100, n), 200) for n in range(4)]
    rig.finish()
    assert rig.kv_cache.preemptions > 0
    assert [rig.reported[s] for s in sequences] == [solo(words(100, n), 200) for n in range(4)]


def test_one_request_may_use_the_whole_pool():
    rig = Rig(SchedulerConfig(4), pages=8)
    sequences = [rig.add(words(127, n), 1) for n in range(2)] + [rig.add(words(1), 127)]
    rig.finish()
    assert [len(rig.reported[s]) for s in sequences] == [1, 1, 127]


def test_several_replies_read_the_prompt_once_and_start_together():
    rig = Rig(SchedulerConfig(8, 2, 2))
    replies = [rig.add(words(300), 10, request="r", choice=n) for n in range(8)]
    while not rig.reported[replies[0]]:
        rig.step()
    assert [len(rig.reported[s]) for s in replies] == [1] * 8
    assert rig.pool.held == 19
    rig.finish()
    assert rig.rows == 300 + 8 * 9


def test_a_prefix_is_reused_within_a_tenant_only():
    rig = Rig(SchedulerConfig(1))
    cached = []
    for tenant in ("a", "a", "b"):
        sequence = rig.add(words(100), 1, tenant=tenant)
        rig.finish()
        cached.append(sequence.kv.cached_tokens)
    assert cached == [0, 96, 0]


def test_prompts_that_arrive_together_share_their_prefix():
    rig = Rig(SchedulerConfig(4))
    for n in range(4):
        rig.add(words(640) + words(10, n + 1), 1)
    rig.finish()
    assert rig.rows < 640 + 4 * 10 + 6 * 16


def test_the_oldest_cached_prefix_is_evicted_first_and_from_its_end():
    rig = Rig(SchedulerConfig(1), pages=10)
    for seed, length in ((1, 64), (2, 64), (3, 64)):
        rig.add(words(length, seed), 1)
        rig.finish()
    first = rig.add(words(64, 1), 1)
    rig.finish()
    assert first.kv.cached_tokens == 32


@pytest.mark.parametrize("slots", [[1], [0, 3], [1, 3]])
def test_a_window_has_no_row_for_an_idle_slot(slots):
    rig = Rig(SchedulerConfig(4, 2, 2))
    for slot in slots:
        rig.add(words(5, slot), 20, slot)
    rig.finish()
    assert rig.rows == len(slots) * (5 + 19)


def test_chunks_follow_each_other_while_another_group_decodes():
    rig = Rig(SchedulerConfig(6, 3, 3, window_tokens=64))
    chat = rig.add(words(5), 500, slot=0)
    rig.step()
    long = rig.add(words(1000, 1), 1, slot=2)
    most_in_flight = steps = 0
    while not long.finish:
        rig.launch()
        most_in_flight = max(most_in_flight, sum(p.group == 1 for p in rig.scheduler.in_flight))
        rig.step()
        steps += 1
    assert most_in_flight >= 2
    assert len(rig.reported[chat]) >= steps // 4
    assert max(batch.rows for batch in rig.batches) == 16


def test_a_short_prompt_does_not_wait_for_a_long_one():
    rig = Rig(SchedulerConfig(2))
    rig.add(words(4000), 1)
    short = rig.add(words(20, 1), 5)
    rig.step()
    assert len(rig.reported[short]) == 1


@pytest.mark.parametrize(("regroup", "groups"), [(True, {0, 1}), (False, {0})])
def test_a_departure_moves_a_sequence_to_the_idle_group(regroup, groups):
    rig = Rig(SchedulerConfig(4, 2, 2, regroup=regroup))
    stayers = [rig.add(words(5, slot), 50, slot) for slot in (0, 1)]
    rig.add(words(5), 3, slot=2)
    for _ in range(12):
        rig.step()
    assert {rig.scheduler.slots.group_of(s.slot) for s in stayers} == groups
    rig.finish()
    assert [rig.reported[s] for s in stayers] == [solo(words(5, slot), 50) for slot in (0, 1)]


@pytest.mark.parametrize(("is_short", "page"), [(False, 1), (True, 0)])
def test_the_cache_stops_growing_when_memory_is_short(is_short, page):
    pool = PagePool(10, lambda: is_short)
    pool.publish(pool.take(), b"hash")
    pool.release([0])
    assert pool.take() == page


def test_a_spare_gives_its_pages_to_a_real_request_and_goes_on_later():
    rig = Rig(SchedulerConfig(2), pages=10)
    spare = rig.add(words(100), 50, spare=True)
    rig.step()
    real = rig.add(words(100, 1), 20)
    for _ in range(20):
        rig.step()
    assert (real.finish, len(rig.reported[spare])) == ("length", 1)
    rig.finish()
    assert rig.reported[spare] == solo(words(100), 50)


def test_an_older_spare_is_preempted_before_a_real_request():
    rig = Rig(SchedulerConfig(2), pages=10)
    spare, real = rig.add(words(10), 140, spare=True), rig.add(words(10, 1), 140)
    for _ in range(140):
        rig.step()
    assert (real.finish, spare.kv.preempted) == ("length", True)


def test_a_spare_reads_its_prompt_only_when_no_real_one_waits():
    rig = Rig(SchedulerConfig(2, window_tokens=64))
    spare, real = rig.add(words(100), 1, spare=True), rig.add(words(200, 1), 1)
    rig.finish()
    assert [s for batch in rig.batches for s in batch.sequences] == [real] * 4 + [spare] * 2


def test_a_grammar_that_is_still_compiling_holds_up_only_its_last_chunk():
    rig = Rig(SchedulerConfig(2, window_tokens=64))
    slow, other = rig.add(words(100), 5, grammar="g"), rig.add(words(5, 1), 10)
    for _ in range(20):
        rig.step()
    assert (other.finish, rig.reported[slow]) == ("length", [])
    assert (slow.kv.computed > 64, rig.scheduler.planner.waits_for(slow)) == (True, "mask")


def test_a_grammar_that_is_always_late_soon_stops_making_others_wait():
    rig = Rig(SchedulerConfig(1))
    slow = rig.add(words(5, 3), 40, grammar="g")
    rig.is_late = lambda _, output: output.position > rig.mask_at[slow]
    while not slow.finish:
        if rig.mask_waits.is_waiting(slow):
            rig.give_mask(slow)
        rig.step()
    assert rig.reported[slow] == solo(words(5, 3), 40)
    assert rig.late_masks == 3  # after 1, 9 and 25 tokens

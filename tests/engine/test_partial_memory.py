"""What sliding and recurrent layers hold, and how much of a prefix they can reuse."""

from itertools import pairwise

import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.kv_cache.pools import size_pools
from tests.support.rig import Rig
from tests.support.toy import solo, words

both_kinds = pytest.mark.parametrize("layers", [{"window": 64}, {"recurrent": True}], ids=str)


def reread(rig, prompt):
    sequence = rig.complete(prompt, 3)
    assert rig.reported[sequence] == solo(prompt, 3)
    return len(prompt) - sequence.kv.cached_tokens


def test_a_sliding_layer_frees_the_pages_that_it_no_longer_sees():
    rig = Rig(SchedulerConfig(1, window_tokens=32), window=64)
    sequence, held = rig.add(words(1000), 200), []
    while not sequence.finish:
        rig.step()
        held.append(rig.kv_cache.sliding.pool.held)
    assert (max(held), held[-2]) == (6, 5)
    assert rig.reported[sequence] == solo(words(1000), 200)


@both_kinds
def test_the_second_turn_reads_little_more_than_what_is_new(layers):
    rig = Rig(SchedulerConfig(2), **layers)
    first = rig.complete(words(1500), 300)
    assert reread(rig, first.tokens + words(20, 1)) <= 20 + 32


@both_kinds
@pytest.mark.parametrize("length", range(1500, 1516, 5))
def test_a_template_may_rewrite_the_reply_and_the_end_of_the_prompt(layers, length):
    rig = Rig(SchedulerConfig(2), **layers)
    rig.complete(words(length), 600)
    assert reread(rig, words(length)[:-6] + words(50, 1)) <= 50 + 24


@both_kinds
def test_a_long_request_does_not_push_out_another_conversation(layers):
    rig = Rig(SchedulerConfig(2, window_tokens=64), **layers)
    first = rig.complete(words(300), 40)
    rig.complete(words(5000, 1), 400)
    assert reread(rig, first.tokens + words(20, 2)) <= 20 + 32


@both_kinds
def test_a_shared_beginning_is_kept_once_it_has_come_twice(layers):
    rig = Rig(SchedulerConfig(1, window_tokens=16), **layers)
    rereads = [reread(rig, words(640) + words(600, n)) for n in range(1, 5)]
    assert rereads[2:] == [600, 600]


@both_kinds
def test_several_replies_read_the_prompt_once(layers):
    rig = Rig(SchedulerConfig(4, 2, 2), **layers)
    replies = [rig.add(words(300), 40, request="r", choice=n) for n in range(4)]
    rig.finish()
    assert rig.rows == 300 + 4 * 39
    assert [rig.reported[s] for s in replies] == [solo(words(300), 40, 0, n) for n in range(4)]


@both_kinds
def test_one_request_may_use_the_whole_pool(layers):
    rig = Rig(SchedulerConfig(4), pages=8, **layers)
    sequences = [rig.add(words(127, n), 1) for n in range(2)] + [rig.add(words(1), 127)]
    rig.finish()
    assert [len(rig.reported[s]) for s in sequences] == [1, 1, 127]


def test_no_pool_shrinks_when_the_kv_pool_grows():
    sizes = [
        size_pools(SchedulerConfig(16), tokens, 512, True) for tokens in range(16, 200_000, 1008)
    ]
    assert all(
        a.sliding_pages <= b.sliding_pages and a.states <= b.states for a, b in pairwise(sizes)
    )
    assert (sizes[0].states, sizes[-1].states) == (18, 68)


def test_a_context_that_was_asked_for_comes_before_the_caches():
    least = size_pools(SchedulerConfig(8), 4096, 1024, True)
    asked, grown = (
        size_pools(SchedulerConfig(8), n, 1024, True, 65536) for n in (65536, 2 * 65536)
    )
    assert (asked.sliding_pages, asked.states) == (least.sliding_pages, least.states)
    assert grown.sliding_pages > least.sliding_pages
    assert grown.states > least.states

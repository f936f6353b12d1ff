"""What windows carry, and planning one while the one before it is in flight."""

import asyncio

import msgspec
import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler import scheduler
from bellpull_schemas.window import Window, WindowResult
from tests.support.caller import serving
from tests.support.families import write_family
from tests.support.rig import Rig
from tests.support.toy import solo, words


def quick_rig(config, **options):
    rig = Rig(config, **options)
    rig.seconds = lambda batch: 0.001
    return rig


@pytest.mark.parametrize("layers", [{}, {"window": 64}, {"recurrent": True}], ids=str)
def test_a_decode_window_is_no_larger_for_a_long_context(layers):
    def largest(context):
        rig = Rig(SchedulerConfig(1), **layers)
        rig.complete(words(context), 40)
        return max(len(msgspec.msgpack.encode(b.window)) for b in rig.batches if b.decode_rows)

    assert largest(8000) < largest(100) + 16 < 150  # larger numbers take a few more bytes


@pytest.mark.parametrize("config", [SchedulerConfig(4), SchedulerConfig(4, 2, 2)], ids=str)
def test_quick_windows_are_planned_ahead_and_waste_no_row_at_the_limit(config):
    rig = quick_rig(config)
    sequences = [rig.add(words(5, n), 50) for n in range(4)]
    rig.finish()
    assert [rig.reported[s] for s in sequences] == [solo(words(5, n), 50) for n in range(4)]
    assert rig.rows == 4 * (5 + 49)
    assert sum(batch.rows for batch in rig.batches if batch.is_ahead) >= 4 * 46


@pytest.mark.parametrize("length", [15, 16, 17])
def test_a_reply_forked_in_another_groups_window_is_never_two_tokens_ahead(length):
    rig = quick_rig(SchedulerConfig(4, 2, 2))
    rig.add(words(5), 50, slot=2)
    for _ in range(5):
        rig.step()
    rig.scheduler.planner.chunks.decode_s = 0.0  # so that one window is in flight, not two
    rig.step()
    rig.launch()
    replies = [rig.add(words(length, 1), 9, 3 * n, "r", choice=n) for n in range(2)]
    rig.finish()
    assert [rig.reported[s] for s in replies] == [solo(words(length, 1), 9, 0, n) for n in range(2)]


def test_slow_windows_are_not_planned_ahead():
    rig = Rig(SchedulerConfig(1))
    rig.seconds = lambda batch: 0.02
    rig.complete(words(5), 50)
    assert not any(batch.is_ahead for batch in rig.batches)


def test_a_stop_wastes_one_row_and_no_token_follows_it():
    rig, reply = quick_rig(SchedulerConfig(1)), solo(words(5, 1), 500, eos=True)
    sequence = rig.complete(words(5, 1), 500, eos=True)
    assert (rig.reported[sequence], sequence.finish) == (reply, "stop")
    assert rig.rows == 5 + len(reply)


def test_a_new_prompt_waits_for_two_windows_at_most():
    rig = quick_rig(SchedulerConfig(2))
    rig.add(words(5), 500)
    for _ in range(10):
        rig.step()
    rig.launch()
    late = rig.add(words(5, 1), 1)
    for _ in range(3):
        rig.step()
    assert late.finish == "length"


@pytest.mark.parametrize("layers", [{}, {"window": 64}, {"recurrent": True}], ids=str)
def test_a_reply_that_was_planned_ahead_is_cached_for_the_next_turn(layers):
    rig = quick_rig(SchedulerConfig(2), **layers)
    prompt = rig.complete(words(100), 300).tokens + words(20, 1)
    second = rig.complete(prompt, 3)
    assert rig.reported[second] == solo(prompt, 3)
    assert second.kv.cached_tokens >= 400 - 32


@pytest.mark.parametrize("layers", [{}, {"window": 5}, {"recurrent": True}], ids=str)
@pytest.mark.parametrize("steps", [10, 11])
def test_a_reply_whose_first_token_comes_from_another_group_gets_one_row_ahead(layers, steps):
    """A second row would lie on a page that it does not have yet."""
    rig = quick_rig(SchedulerConfig(4, 2, 3, regroup=False), **layers)
    rig.add(words(5), 100, slot=2)
    for _ in range(steps):
        rig.step()
    replies = [rig.add(words(31, 1), 40, slot, "pair", n) for n, slot in enumerate((0, 3))]
    rig.finish()
    assert [rig.reported[s] for s in replies] == [solo(words(31, 1), 40, 0, n) for n in (0, 1)]


class OverTheWire:
    """An executor that passes on only what survives msgpack."""

    def __init__(self, executor):
        self._executor = executor

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def submit(self, window):
        self._executor.submit(through_msgpack(window, Window))

    def start(self, on_results):
        self._executor.start(lambda found: on_results(through_msgpack(found, list[WindowResult])))


def through_msgpack(value, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)


@pytest.mark.parametrize("family", ["mistral", "gemma3", "qwen3_5"])
def test_msgpack_and_planning_ahead_change_no_bit_of_a_real_model(tmp_path, monkeypatch, family):
    folder, ahead = write_family(tmp_path, family), []
    sampling = {"seed": 3, "logprobs": 3, "repeat_penalty": 1.2, "frequency_penalty": 0.3}

    async def replies(**settings):
        async with serving(folder, batch=4, **settings) as caller:
            commit = caller.scheduler.commit

            def noting(*arguments):
                ahead.append(caller.scheduler.in_flight[0].is_ahead)
                return commit(*arguments)

            caller.scheduler.commit = noting
            asked = [caller.ask_for(2, words(n), 90, ignore_eos=True, **sampling) for n in (7, 70)]
            answers = await asyncio.gather(*(answer for pair in asked for answer in pair))
            return [(answer.tokens, answer.logprobs) for answer in answers]

    monkeypatch.setattr(scheduler, "LEAST_GAP_SHARE", 1e9)
    plain = asyncio.run(replies())
    assert not any(ahead)
    monkeypatch.setattr(scheduler, "LEAST_GAP_SHARE", 1e-9)
    for layout in ({}, {"layer_split": "2", "kv_tokens": 384}):
        ahead.clear()
        assert asyncio.run(replies(wrap=OverTheWire, **layout)) == plain
        assert sum(ahead) > 20

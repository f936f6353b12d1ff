"""Sliding, shared and recurrent layers give a row the same bits however it is reached."""

import numpy as np
import pytest

from bellpull import _core
from bellpull_schemas.window import (
    Copy,
    Pool,
)
from testing.core import Core, add_output, add_span, new_window, relative_error
from tests.support.families import WINDOW

TOKENS = np.random.default_rng(2).integers(2, 259, 600).tolist()  # into a second segment
PAGES = list(range(38))
NAMES = ["gemma4", "gpt_oss", "qwen3_5", "qwen4", "deepseek"]


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("kernels", _core.instruction_sets())
@pytest.mark.parametrize("name", NAMES)
def test_chunks_neighbours_threads_and_stages_change_nothing(family, name, kernels, cache_type):
    def beside(window):
        add_span(window, TOKENS[:3], 0, [100], [100], 1)

    expected = Core(family(name), kernels, threads=1, cache_type=cache_type).logits(TOKENS)
    core = Core(family(name), kernels, threads=4, cuts=[2], cache_type=cache_type)
    chunks = [1, 2, 250, 255, 1, 1, 5, 1, 30, 1, 1, 1, 1, 50]
    assert np.array_equal(core.logits(TOKENS, chunks, beside=beside), expected)


def last_row(core, start, pages, sliding_pages, state=0, copies=(), history=None):
    window = new_window(keep_logits=True, copies=list(copies))
    add_span(window, TOKENS[start:], start, pages, sliding_pages, state, history=history)
    add_output(window, len(TOKENS) - start - 1, len(TOKENS))
    (window,) = core.run(window)
    return window.error.message if window.error else np.frombuffer(window.vectors[0], np.float32)


@pytest.mark.parametrize("name", NAMES)
def test_copies_stand_in_and_pages_out_of_sight_are_not_needed(family, name):
    core, start = Core(family(name)), 570
    expected = core.logits(TOKENS)[-1]
    core.logits(TOKENS[:start])
    first_seen = (start + 1 - WINDOW) // 16
    sliding = [-1] * first_seen + [page + 200 for page in PAGES[first_seen:]]
    copies = [Copy(Pool.SLIDING_PAGES, page, page + 200) for page in PAGES[first_seen:]]
    if not core.model.sliding_window:
        copies = [Copy(Pool.STATES, 0, 5)] * core.model.is_recurrent
    found = last_row(core, start, PAGES, sliding, 5, copies, TOKENS[:start])
    assert np.array_equal(found, expected)


def test_a_window_that_would_stray_is_refused(family):
    too_few = [-1] * 34 + PAGES[34:]
    assert "sliding page" in last_row(Core(family("gemma4")), 570, PAGES, too_few)
    recurrent = Core(family("qwen3_5"))
    assert "outside its pool" in last_row(recurrent, 570, PAGES, [], state=8)
    assert "state" in last_row(recurrent, 570, PAGES, [], state=-1)
    sharing = add_span(add_span(new_window(), [1], 0, [0], state=3), [1], 0, [1], state=3)
    assert "state of its own" in recurrent.run(sharing)[0].error.message


@pytest.mark.parametrize("kernels", _core.instruction_sets())
@pytest.mark.parametrize("name", ["qwen3", "gemma4"])  # heads of 48, and of 32 and 64
def test_the_8_bit_cache_is_close_to_the_16_bit_one(family, name, kernels):
    coded, halves = (
        Core(family(name), kernels, cache_type=t).logits(TOKENS) for t in ("q8_0", "f16")
    )
    assert 0.001 < relative_error(coded, halves) < 0.03

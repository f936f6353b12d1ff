"""Sliding, shared and recurrent layers give a row the same bits however it is reached."""

import numpy as np
import pytest

from bellpull import _core
from testing.core import Core, relative_error
from tests.support.families import WINDOW

TOKENS = np.random.default_rng(2).integers(2, 259, 600).tolist()  # into a second segment
PAGES = list(range(38))
NAMES = ["gemma4", "gpt_oss", "qwen3_5"]


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("kernels", _core.instruction_sets())
@pytest.mark.parametrize("name", NAMES)
def test_chunks_neighbours_threads_and_stages_change_nothing(family, name, kernels, cache_type):
    def beside(window):
        window.add_span(TOKENS[:3], 0, [100], [100], 1)

    expected = Core(family(name), kernels, threads=1, cache_type=cache_type).logits(TOKENS)
    core = Core(family(name), kernels, threads=4, cuts=[2], cache_type=cache_type)
    chunks = [1, 2, 250, 255, 1, 1, 5, 1, 30, 1, 1, 1, 1, 50]
    assert np.array_equal(core.logits(TOKENS, chunks, beside=beside), expected)


def last_row(core, start, pages, sliding_pages, state=0, **copies):
    window = _core.Window()
    window.keep_logits = True
    for kind, pairs in copies.items():
        setattr(window, kind, pairs)
    window.add_span(TOKENS[start:], start, pages, sliding_pages, state)
    window.add_draw(len(TOKENS) - start - 1, len(TOKENS), _core.Sampling())
    (window,) = core.run(window)
    return window.error or np.frombuffer(window.logits(0), np.float32)


@pytest.mark.parametrize("name", NAMES)
def test_copies_stand_in_and_pages_out_of_sight_are_not_needed(family, name):
    core, start = Core(family(name)), 570
    expected = core.logits(TOKENS)[-1]
    core.logits(TOKENS[:start])
    first_seen = (start + 1 - WINDOW) // 16
    sliding = [-1] * first_seen + [page + 200 for page in PAGES[first_seen:]]
    copies = [(page, page + 200) for page in PAGES[first_seen:]]
    found = last_row(core, start, PAGES, sliding, 5, sliding_copies=copies, state_copies=[(0, 5)])
    assert np.array_equal(found, expected)


def test_a_window_that_would_stray_is_refused(family):
    too_few = [-1] * 34 + PAGES[34:]
    assert "sliding page" in last_row(Core(family("gemma4")), 570, PAGES, too_few)
    assert "state" in last_row(Core(family("qwen3_5")), 570, PAGES, [], state=8)


@pytest.mark.parametrize("kernels", _core.instruction_sets())
@pytest.mark.parametrize("name", ["qwen3", "gemma4"])  # heads of 48, and of 32 and 64
def test_the_8_bit_cache_is_close_to_the_16_bit_one(family, name, kernels):
    coded, halves = (
        Core(family(name), kernels, cache_type=t).logits(TOKENS) for t in ("q8_0", "f16")
    )
    assert 0.001 < relative_error(coded, halves) < 0.03

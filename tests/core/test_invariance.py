"""A row's logits have the same bits however it was run."""

import random

import numpy as np
import pytest

from bellpull import _core
from bellpull_schemas.window import (
    Copy,
    Pool,
)
from testing.core import Core, add_output, add_span, floats_of, new_window
from tests.support.models import convert

LENGTH = 560  # past the first attention segment
TOKENS = np.random.default_rng(3).integers(0, 300, LENGTH).tolist()
ALL_TYPES = ["Q8_0", "Q4_K", "BF16", "Q6_K", "Q5_0", "F16", "Q4_0", "F32"]


@pytest.fixture(scope="module")
def mixed(tiny, tmp_path_factory):
    return convert(tiny, tmp_path_factory.mktemp("mixed") / "mixed.gguf", ALL_TYPES)[0]


@pytest.fixture(scope="module", params=_core.instruction_sets())
def kernels(request):
    return request.param


@pytest.fixture(scope="module")
def alone(mixed, kernels):
    return Core(mixed, kernels, threads=1).logits(TOKENS)


def random_chunks(total, rng):
    chunks = []
    while total:
        chunks.append(min(total, rng.choice([1, 1, 2, 3, 5, 7, 8, 13, 31, 50])))
        total -= chunks[-1]
    return chunks


def test_one_row_at_a_time(mixed, kernels, alone):
    assert np.array_equal(Core(mixed, kernels).logits(TOKENS, [1] * LENGTH), alone)


@pytest.mark.parametrize(("threads", "cuts"), [(2, []), (3, []), (7, []), (2, [2]), (4, [1, 2, 3])])
def test_any_chunks_neighbours_pages_threads_and_split(mixed, kernels, alone, threads, cuts):
    rng = random.Random(threads + len(cuts))
    pages = rng.sample(range(400), LENGTH // 16)

    def neighbours(window):
        for page in range(400, 400 + rng.randrange(4)):
            add_span(window, rng.choices(range(300), k=rng.randint(1, 9)), 0, [page])

    core = Core(mixed, kernels, threads, cuts)
    found = core.logits(TOKENS, random_chunks(LENGTH, rng), pages, beside=neighbours)
    assert np.array_equal(found, alone)


def test_shared_and_copied_pages(mixed, kernels, alone):
    core = Core(mixed, kernels, cuts=[2])
    core.logits([*TOKENS[:200], 7, 7, 7])  # its page 12 goes on with other tokens
    core.run(new_window(copies=[Copy(Pool.PAGES, 12, 100)]))
    pages = [*range(12), *range(100, 130)]
    assert np.array_equal(core.logits(TOKENS, pages=pages, start=200), alone[200:])


@pytest.mark.parametrize(("threads", "replies"), [(1, 11), (2, 3), (7, 11)])
def test_replies_that_share_a_prefix_in_one_window(mixed, kernels, alone, threads, replies):
    """They end in different segments and pages, and a stranger's row lies between them."""
    core, window = Core(mixed, kernels, threads), new_window(keep_logits=True)
    core.logits(TOKENS)
    positions = np.linspace(LENGTH - 2, 490, replies).astype(int).tolist()
    for reply, position in enumerate(positions):
        page, own = position // 16, 100 + reply
        window.copies.append(Copy(Pool.PAGES, page, own))
        add_span(
            window, [TOKENS[position]], position, [*range(page), own], history=TOKENS[:position]
        )
        add_span(window, [7], 0, [200 + reply])
    for reply, position in enumerate(positions):
        add_output(window, 2 * reply, position + 1)
    assert np.array_equal(floats_of(core.run(window)), alone[positions])


def test_a_page_written_in_the_same_window_can_be_read(mixed, kernels, alone):
    def writer(window):
        add_span(window, TOKENS[:32], 0, [0, 1])

    found = Core(mixed, kernels).logits(TOKENS[:40], pages=[0, 1, 5], start=32, beside=writer)
    assert np.array_equal(found, alone[32:40])


@pytest.mark.parametrize("rows", [264, 265, 521, 528, 529])
def test_windows_that_fill_the_matmuls_panels(mixed, kernels, alone, rows):
    """A panel has up to 264 rows, which is not a whole number of every set's blocks."""
    assert np.array_equal(Core(mixed, kernels).logits(TOKENS[:rows]), alone[:rows])


def test_the_real_model(smol_gguf):
    tokens = np.random.default_rng(4).integers(0, 49152, 100).tolist()
    expected = Core(smol_gguf, threads=1).logits(tokens)
    chunks = random_chunks(100, random.Random(0))
    assert np.array_equal(
        Core(smol_gguf, threads=3, cuts=[11, 20]).logits(tokens, chunks), expected
    )

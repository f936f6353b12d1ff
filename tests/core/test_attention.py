"""Attention's integer products against NumPy in float64, on rows that strain their ranges."""

import numpy as np
import pytest

from bellpull import _core
from bellpull.engine.loading.devices import choose_cpu
from tests.support.steps import Steps, normal

ROWS = 530  # past the first segment
# Equal weights all round the same way, and 512 of them each get a code of about 500.
TOLERANCES = {"F16": 0.001, "Q8_0": 0.03}


def steps_of(kernels, cache_type, size, sliding_window=0):
    """For rows that have a query, a key and a value."""
    spec = _core.AttentionSpec(1, size**-0.5, [], 1.0, [], True)
    steps = [_core.Slice(0, part * size, size, 3 * size, part + 1) for part in range(3)]
    steps.append(_core.Attend(spec, 0, 1, 2, 3, 4))
    widths, caches = [3 * size, *[size] * 4], [_core.KvShape(1, size, sliding_window)]
    return Steps(choose_cpu(kernels), widths, steps, caches, cache_type)


def weighted(scores, values):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ values / weights.sum(axis=-1, keepdims=True)


def errors_of(kernels, cache_type, rows, sliding_window=0):
    queries, keys, values = rows
    scores = queries.astype("f8") @ keys.T / np.sqrt(queries.shape[1])
    scores[np.triu_indices(ROWS, 1)] = -np.inf
    scores[np.tril_indices(ROWS, -(sliding_window or ROWS))] = -np.inf
    expected = weighted(scores, values)
    core = steps_of(kernels, cache_type, queries.shape[1], sliding_window)
    errors = np.linalg.norm(core(np.hstack(rows), [ROWS - 1, 1]) - expected, axis=1)
    return errors / np.linalg.norm(expected, axis=1)


def random_rows(size):
    return [normal(ROWS, size, seed=seed) for seed in range(3)]


def largest_sums(size):
    """Every code is as large as its vector allows, and all products have one sign."""
    signs = np.where(np.arange(ROWS) % 7 == 0, -1, 1)[:, None]
    ones = np.ones((ROWS, size), "f4")
    return ones, signs * ones, 3 * signs * ones


def flat_weights(size):
    return np.zeros((ROWS, size), "f4"), normal(ROWS, size), np.full((ROWS, size), -5, "f4")


def a_sink_with_a_small_value(size):
    """The first position takes nearly all the weight, and the many others give the result."""
    queries, keys, values = (rows / 2 for rows in random_rows(size))
    queries[:, 0], keys[:, 0], keys[0], values[0] = np.sqrt(size), 0, 0, values[0] / 1000
    keys[0, 0] = 10
    return queries, keys, values + 1 * (np.arange(ROWS) > 0)[:, None]


def far_from_one(size):
    queries, keys, values = random_rows(size)
    return queries * 1e3, keys / 1e3, values * np.geomspace(0.01, 1e4, ROWS)[:, None]


@pytest.mark.parametrize("size", [16, 80, 512])
@pytest.mark.parametrize("cache_type", TOLERANCES)
@pytest.mark.parametrize(
    "make", [random_rows, largest_sums, flat_weights, a_sink_with_a_small_value, far_from_one]
)
def test_every_row_agrees_with_numpy(make, cache_type, size):
    for kernels in _core.instruction_sets():
        assert errors_of(kernels, cache_type, make(size)).max() < TOLERANCES[cache_type], kernels


@pytest.mark.parametrize("cache_type", TOLERANCES)
@pytest.mark.parametrize("kernels", _core.instruction_sets())
class TestEachKernel:
    def test_a_sliding_window(self, kernels, cache_type):
        assert errors_of(kernels, cache_type, random_rows(64), 37).max() < TOLERANCES[cache_type]

    def test_zeros_stay_zeros(self, kernels, cache_type):
        assert not steps_of(kernels, cache_type, 64)(np.zeros((ROWS, 3 * 64))).any()

    @pytest.mark.parametrize("stale", [6e4, np.inf, np.nan])
    def test_what_a_page_held_before_changes_no_bit(self, kernels, cache_type, stale):
        core, rows = steps_of(kernels, cache_type, 64), np.hstack(random_rows(64))[:41]
        expected = core(rows, [19, 1, 21])
        core(np.full((64, 3 * 64), stale))
        assert np.array_equal(core(rows, [19, 1, 21]), expected)


@pytest.mark.parametrize("kernels", _core.instruction_sets())
def test_a_key_channel_with_a_large_bias_costs_less_than_halves_would(kernels):
    """As Qwen 2 has. It sets the scale of the whole key."""
    queries, keys, values = random_rows(64)
    queries[:, 0] += 10
    keys[:, 0] += 200
    exact = weighted(keys.astype("f8") @ queries[-1] / 8, values)
    halves = weighted(keys.astype("f2").astype("f8") @ queries[-1] / 8, values)
    error = errors_of(kernels, "F16", (queries, keys, values))[-1]
    assert error < np.linalg.norm(halves - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("kernels", _core.instruction_sets())
def test_weights_that_round_to_nothing_lose_under_a_hundredth(kernels):
    """The worst case: all but the first are just under half a code, and have the same value."""
    queries, keys = np.zeros((2, ROWS, 64), "f4")
    queries[:, 0], keys[0, 0] = 8, np.log(2 * 32767) + 0.02
    assert errors_of(kernels, "F16", (queries, keys, np.ones((ROWS, 64), "f4"))).max() < 0.008

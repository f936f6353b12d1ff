"""Attention's integer products against NumPy in float64, on rows that strain their ranges."""

import numpy as np
import pytest

from bellpull import _core
from bellpull.engine.loading.devices import choose_cpu
from tests.support.steps import Steps, normal

ROWS = 530  # past the first segment
# Equal weights all round the same way, and 512 of them each get a code of about 500.
TOLERANCES = {"F16": 0.001, "Q8_0": 0.03}


def attend(kernels, cache_type, queries, keys, values):
    size = queries.shape[1]
    spec = _core.AttentionSpec(1, size**-0.5, [], 1.0, [], True)
    steps = [_core.Slice(0, part * size, size, 3 * size, part + 1) for part in range(3)]
    steps.append(_core.Attend(spec, 0, 1, 2, 3, 4))
    widths, caches = [3 * size, *[size] * 4], [_core.KvShape(1, size, 0)]
    core = Steps(choose_cpu(kernels), widths, steps, caches, cache_type)
    return core(np.hstack([queries, keys, values]), [ROWS - 1, 1])


def expected_of(queries, keys, values):
    scores = queries.astype("f8") @ keys.T / np.sqrt(queries.shape[1])
    scores[np.triu_indices(ROWS, 1)] = -np.inf
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights @ values / weights.sum(axis=1, keepdims=True)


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
    rows = make(size)
    expected = expected_of(*rows)
    for kernels in _core.instruction_sets():
        errors = np.linalg.norm(attend(kernels, cache_type, *rows) - expected, axis=1)
        assert (errors / np.linalg.norm(expected, axis=1)).max() < TOLERANCES[cache_type], kernels


def test_zeros_stay_zeros():
    zeros = np.zeros((ROWS, 64), "f4")
    for cache_type in TOLERANCES:
        assert not attend(None, cache_type, zeros, zeros, zeros).any()

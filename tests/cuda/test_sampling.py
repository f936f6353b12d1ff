"""The GPU's sampler. Its race has the CPU's random numbers, so it must pick the CPU's tokens."""

import numpy as np
import pytest

from bellpull_schemas.sampling import Sampling
from bellpull_schemas.window import (
    Masks,
)
from testing.core import add_output, log_softmax
from tests.core.test_sampling import SETTINGS, repetitive, sampling_of
from tests.support.samplers import probabilities
from tests.support.steps import CPU, Steps, normal

LOGITS = normal(1001) * 2
ALLOWED = np.random.default_rng(0).random(1024) < 0.02  # by any grammar


def sample(device, logits, outputs):
    """Each of `outputs` is (sampling, other arguments), and has random numbers of its own."""
    steps = Steps(device, [len(logits)], [], samples=True)
    window = steps.window(logits[None])
    for choice, (sampling, more) in enumerate(outputs):
        position = len(more.get("history", ()))
        add_output(window, 0, position, sampling, choice=choice, **more)
        if sampling.grammar:
            bits = np.packbits(ALLOWED, bitorder="little").tobytes()
            steps.pipeline.send_masks(Masks(window.outputs[-1].sequence, position, [bits]))
    window.removed.clear()  # or the masks would go too
    (finished,) = steps.run(window)
    assert not finished.error
    return finished


def tokens(device, logits, outputs):
    return np.array(sample(device, logits, outputs).tokens)


def assert_picks_as_the_cpu(gpu, logits, outputs):
    """Two tokens may arrive within a rounding of each other."""
    found = tokens(gpu, logits, outputs)
    assert (found != tokens(CPU, logits, outputs)).sum() <= len(outputs) // 100
    return found


@pytest.mark.parametrize("settings", SETTINGS)
def test_every_sampler_in_any_order(gpu, settings):
    context = repetitive(LOGITS)
    output = (sampling_of(settings), {"history": context})
    found = assert_picks_as_the_cpu(gpu, LOGITS, [output] * 100)
    assert probabilities(LOGITS, settings, context)[found].all()


def test_a_real_vocabulary(gpu):
    settings = [{"top_k": 40, "top_p": 0.9}, {"top_p": 0.95}, {"temperature": 0.0}, {}]
    outputs = [(sampling_of(own), {}) for own in settings * 2]
    assert_picks_as_the_cpu(gpu, normal(128_256) * 3, outputs)


@pytest.mark.parametrize(
    ("settings", "kept"), [({"top_k": 3}, 3), ({"top_p": 0.0045}, 5), ({"temperature": 0.0}, 1)]
)
def test_ties_go_to_the_lower_tokens(gpu, settings, kept):
    logits = np.zeros(1000, np.float32)
    logits[::2] = -0.0
    assert set(tokens(gpu, logits, [(sampling_of(settings), {})] * 80)) == set(range(kept))


def test_biases_penalties_and_masks(gpu):
    best = np.argsort(-LOGITS)[:9].tolist()
    settings = {"logit_bias": [(best[0], -1e9), (7, 6.0)], "frequency_penalty": 0.7, "top_k": 500}
    outputs = [(sampling_of(settings, grammar=g), {"history": best * 2}) for g in ("", "any")]
    found = assert_picks_as_the_cpu(gpu, LOGITS, outputs * 50)
    assert ALLOWED[found[1::2]].all()
    assert best[0] not in found
    assert 7 in found


def test_logprobs_are_the_models_own(gpu):
    sampling = sampling_of({"logprobs": 5, "temperature": 0.3})
    finished = sample(gpu, LOGITS, [(sampling, {"scored": 17}), (sampling, {})])
    expected = log_softmax(LOGITS)
    assert finished.tokens[0] == 17
    for index in range(2):
        assert finished.logprobs[index].value == pytest.approx(
            expected[finished.tokens[index]], abs=1e-5
        )
        best = np.argsort(-expected)[:5]
        np.testing.assert_allclose(
            finished.logprobs[index].top, np.c_[best, expected[best]], atol=1e-5
        )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_broken_logits_still_give_a_token(gpu, value):
    outputs = [(sampling_of(settings, logprobs=2), {}) for settings in SETTINGS]
    found = tokens(gpu, np.full(100, value, np.float32), outputs)
    assert ((found >= 0) & (found < 100)).all()


@pytest.mark.parametrize("value", [np.nan, -1e30])
def test_a_logprob_that_json_cannot_hold_is_minus_9999(gpu, value):
    logits = np.array([0, value], np.float32)
    for device in (CPU, gpu):
        (logprob,) = sample(
            device, logits, [(Sampling(logprobs=2), {"scored": 1})]
        ).logprobs.values()
        assert logprob.value == -9999
        assert all(-9999 <= alternative <= 0 for _, alternative in logprob.top)

"""The core's sampler, against transformers' logits processors."""

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from bellpull import _core
from tests.support.core import Core, log_softmax

PROMPT = [5, 6, 7]
DRAWS = 20_000


@pytest.fixture(scope="module", params=_core.instruction_sets())
def core(tiny, request):
    return Core(tiny, request.param)


@pytest.fixture(scope="module")
def logits(core):
    return core.logits(PROMPT)[-1]


def draw(core, draws):
    """Each of `draws` is (position, sampling, other arguments)."""
    window = _core.Window()
    window.add_span(PROMPT, 0, [0])
    for position, sampling, more in draws:
        window.add_draw(2, position, sampling, **more)
    (finished,) = core.run(window)
    assert not finished.error
    return finished


def tokens_of(core, draws):
    finished = draw(core, draws)
    return [finished.token(index) for index in range(len(draws))]


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"temperature": 1}, []),
        ({"temperature": 0.4}, [TemperatureLogitsWarper(0.4)]),
        ({"temperature": 1, "top_k": 7}, [TopKLogitsWarper(7)]),
        ({"temperature": 1, "top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        ({"temperature": 1, "top_p": 0.0}, [TopKLogitsWarper(1)]),
        ({"temperature": 1, "min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"temperature": 1, "top_p": 0.5, "min_p": 0.1},
            [TopPLogitsWarper(0.5), MinPLogitsWarper(0.1)],
        ),
        (
            {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
            [
                TemperatureLogitsWarper(0.7),
                TopKLogitsWarper(40),
                TopPLogitsWarper(0.9),
                MinPLogitsWarper(0.05),
            ],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_draws_follow_the_reference_distribution(core, logits, settings, warpers):
    scores = torch.from_numpy(logits.copy())[None]
    for warper in warpers:
        scores = warper(None, scores)
    expected = DRAWS * torch.softmax(scores[0].double(), 0).numpy()
    sampling = _core.Sampling(seed=9, **settings)
    counts = np.bincount(tokens_of(core, [(p, sampling, {}) for p in range(DRAWS)]), minlength=300)
    assert not counts[expected == 0].any()
    assert counts[expected > 20].all()
    common = expected > 5
    chi_squared = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 5 * np.sqrt(2 * common.sum())


@pytest.mark.parametrize("temperature", [0.0, 1e-42, 1e-30, 1e-6])
def test_no_temperature_takes_the_largest_logit(core, logits, temperature):
    sampling = _core.Sampling(temperature=temperature)
    assert tokens_of(core, [(3, sampling, {})]) == [logits.argmax()]


def test_penalties_and_bias(core, logits):
    rng = np.random.default_rng(0)
    best = np.argsort(-logits)[:12]
    draws, expected = [], []
    for _ in range(200):
        recent, generated = rng.choice(best, 4).tolist(), rng.choice(best, 8).tolist()
        biased, bias = int(rng.choice(best)), rng.uniform(-1, 1)
        scores = logits.copy()
        scores[biased] += bias
        repeat = RepetitionPenaltyLogitsProcessor(1.3)
        scores = repeat(torch.tensor([recent]), torch.from_numpy(scores)[None])[0].numpy()
        times = np.bincount(generated, minlength=300)
        expected.append((scores - 0.15 * times - 0.1 * (times > 0)).argmax())  # OpenAI's formula
        sampling = _core.Sampling(
            repeat_penalty=1.3,
            frequency_penalty=0.15,
            presence_penalty=0.1,
            logit_bias=[(biased, bias)],
        )
        draws.append((3, sampling, {"recent": recent, "generated": generated}))
    assert len(set(expected)) > 3
    assert tokens_of(core, draws) == expected


def test_logprobs_are_the_models_own(core, logits):
    sampling = _core.Sampling(temperature=0.01, top_p=0.2, logit_bias=[(9, 50.0)], logprobs=5)
    finished = draw(core, [(3, sampling, {}), (3, sampling, {"given": 11})])
    expected = log_softmax(logits)
    assert [finished.token(0), finished.token(1)] == [9, 11]
    assert [finished.logprob(0), finished.logprob(1)] == pytest.approx(expected[[9, 11]], abs=1e-5)
    best = np.argsort(-expected)[:5]
    assert finished.top(0) == [(t, pytest.approx(expected[t], abs=1e-5)) for t in best]


def test_a_draw_depends_on_seed_choice_and_position_alone(core):
    def run(seed, choice, positions):
        sampling = _core.Sampling(seed=seed, choice=choice, temperature=1)
        return tokens_of(core, [(position, sampling, {}) for position in positions])

    first = run(1, 0, range(40))
    assert run(1, 0, range(39, 19, -1)) == first[:19:-1]
    assert first not in (run(2, 0, range(40)), run(1, 1, range(40)))
    assert run(1, 1, range(40)) != run(2, 0, range(40))

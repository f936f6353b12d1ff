"""The core's sampler, against transformers' logits processors and plain definitions."""

import ctypes
import random

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from bellpull import _core
from bellpull_schemas.sampling import Breakers, Sampling
from testing.core import Core, add_output, add_span, log_softmax, new_window
from tests.support.samplers import LLAMA_ORDER, USUAL_ORDER, dry_penalties, probabilities, softmax

PROMPT = [5, 6, 7]
SAMPLES = 10_000


@pytest.fixture(scope="module", params=_core.instruction_sets())
def core(tiny, request):
    return Core(tiny, request.param)


@pytest.fixture(scope="module")
def logits(core):
    return core.logits(PROMPT)[-1]


def sample(core, outputs):
    """Each of `outputs` is (position, sampling, other arguments of `add_output`)."""
    window = add_span(new_window(), PROMPT, 0, [0])
    for position, sampling, more in outputs:
        add_output(window, 2, position, sampling, **more)
    (finished,) = core.run(window)
    assert not finished.error
    return finished


def tokens_of(core, outputs):
    return sample(core, outputs).tokens


def sampling_of(settings, **more):
    settings = {"seed": 9} | settings | more
    if "dry" in settings:
        multiplier, base, allowed_length, runs = settings.pop("dry")
        settings |= {
            "dry_multiplier": multiplier,
            "dry_base": base,
            "dry_allowed_length": allowed_length,
            "dry_breakers": [Breakers(run[:1], [run[1:]]) for run in runs],
        }
    return Sampling(**settings)


def repetitive(logits):
    """A context in which several of the likeliest tokens would carry a repetition on."""
    a, b, c, d, e = np.argsort(-logits)[:5].tolist()
    return [e, e, a, b, c, d, a, b, a, e, a, b, d, e, e, a, b]


def assert_follows(core, expected, sampling, history=()):
    outputs = [(len(history), sampling, {"history": history, "choice": n}) for n in range(SAMPLES)]
    counts = np.bincount(tokens_of(core, outputs), minlength=300)
    expected = SAMPLES * expected
    assert not counts[expected == 0].any()
    assert counts[expected > 20].all()
    common = expected > 5
    chi_squared = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 5 * np.sqrt(2 * common.sum())


CUTS = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.05}
EVERYTHING = CUTS | {
    "repeat_penalty": 1.1,
    "dry": (0.3, 1.75, 2, []),
    "top_n_sigma": 2.0,
    "typical_p": 0.9,
    "xtc_probability": 1.0,
    "xtc_threshold": 0.05,
}
SETTINGS = [
    {},
    {"temperature": 0.4},
    {"top_k": 7},
    {"top_p": 0.6},
    {"top_p": 0.0},
    {"min_p": 0.2},
    {"top_p": 0.5, "min_p": 0.1},
    {"typical_p": 0.3},
    {"top_n_sigma": 1.5},
    {"temperature": 0.4, "xtc_probability": 0.3, "xtc_threshold": 0.03},
    {"dry": (0.8, 1.75, 2, [])},
    CUTS,
    CUTS | {"temperature": 0.3, "order": LLAMA_ORDER},
    {"temperature": 0.3, "top_p": 0.5, "min_p": 0.1, "order": LLAMA_ORDER},
    CUTS | {"order": ["min_p"]},
    EVERYTHING,
    EVERYTHING | {"order": LLAMA_ORDER},
    *(
        EVERYTHING | {"order": random.Random(n).sample(USUAL_ORDER, len(USUAL_ORDER))}
        for n in range(6)
    ),
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_samples_follow_the_reference_distribution(core, logits, settings):
    context = repetitive(logits)
    expected = probabilities(logits, settings, context)
    assert_follows(core, expected, sampling_of(settings), context)


def llama_cpp_probabilities(library, logits, settings, context):
    real, size, pointer = ctypes.c_float, ctypes.c_size_t, ctypes.c_void_p
    multiplier, base, allowed_length, _ = settings["dry"]
    arguments = {
        "dry": (None, real(multiplier), real(base), allowed_length, 1000, None, size(0)),
        "top_n_sigma": (real(settings["top_n_sigma"]),),
        "top_k": (settings["top_k"],),
        "typical": (real(settings["typical_p"]), size(1)),
        "top_p": (real(settings["top_p"]), size(1)),
        "min_p": (real(settings["min_p"]), size(1)),
        "xtc": (real(1), real(settings["xtc_threshold"]), size(1), 0),
        "temp": (real(settings["temperature"]),),
    }

    class Token(ctypes.Structure):
        _fields_ = (("id", ctypes.c_int32), ("logit", real), ("p", real))

    class Tokens(ctypes.Structure):
        _fields_ = (
            ("data", ctypes.POINTER(Token)),
            ("size", size),
            ("selected", ctypes.c_int64),
            ("sorted", ctypes.c_bool),
        )

    data = (Token * len(logits))(*(Token(n, logit, 0) for n, logit in enumerate(logits)))
    left = Tokens(data, len(logits), -1, False)
    for name, values in arguments.items():
        make = getattr(library, f"llama_sampler_init_{name}")
        make.restype = pointer
        sampler = pointer(make(*values))
        for token in context:
            library.llama_sampler_accept(sampler, token)
        library.llama_sampler_apply(sampler, ctypes.byref(left))
        library.llama_sampler_free(sampler)
    scores = np.full(len(logits), -np.inf)
    for token in left.data[: left.size]:
        scores[token.id] = token.logit
    return softmax(scores)


@pytest.mark.full
@pytest.mark.parametrize(
    "changes",
    [{}, {"top_k": 300, "typical_p": 0.5, "top_n_sigma": 0}, {"top_n_sigma": 1.0, "typical_p": 1}],
)
def test_llama_servers_order_gives_llama_cpps_distribution(core, logits, peers, changes):
    """Its typical-p gets no entropy while tokens that top-n-sigma dropped are still listed."""
    library = ctypes.CDLL(str(peers / "peers/llama/bin/libllama.so"))
    settings = EVERYTHING | {"order": LLAMA_ORDER, "repeat_penalty": 1.0} | changes
    context = repetitive(logits)
    expected = llama_cpp_probabilities(library, logits, settings, context)
    assert_follows(core, expected, sampling_of(settings), context)


def test_dry_penalises_repetitions_up_to_a_breaker(core, logits):
    rng = random.Random(0)
    best = np.argsort(-logits)[:4].tolist()
    outputs, expected = [], []
    for _ in range(2000):
        context = rng.choices(best, [3, 3, 1, 1], k=rng.randrange(40))
        breakers = [rng.choices(best, k=rng.randint(1, 3)) for _ in range(rng.randrange(3))]
        dry = (rng.uniform(0.05, 0.5), rng.choice([1.0, 1.75, 1e6]), rng.randrange(4), breakers)
        scores = logits.astype(np.float64)
        for token, penalty in dry_penalties(context, *dry).items():
            scores[token] -= penalty
        expected.append(scores.argmax())
        outputs.append(
            (len(context), sampling_of({"dry": dry}, temperature=0), {"history": context})
        )
    assert len(set(expected)) > 4
    assert tokens_of(core, outputs) == expected


def test_dry_looks_back_as_far_as_its_last_n(core, logits):
    best, second = np.argsort(-logits)[:2].tolist()
    history = [1, 2, best, 1, 2]
    outputs = [
        (5, Sampling(temperature=0, dry_multiplier=1e3, dry_last_n=n), {"history": history})
        for n in (0, 4, 5)
    ]
    assert tokens_of(core, outputs) == [best, best, second]


def test_a_sampler_that_the_order_names_twice_runs_once(core):
    def run(order):
        sampling = Sampling(temperature=0.3, order=order)
        return tokens_of(core, [(position, sampling, {}) for position in range(100)])

    assert run(["temperature", "temperature"]) == run(["temperature"]) != run([])


def test_a_banned_token_does_not_widen_top_n_sigma(core, logits):
    without = logits.copy()
    without[9] = -np.inf
    settings = {"top_n_sigma": 1.0}
    sampling = sampling_of(settings, logit_bias=[(9, -1e9)])
    assert_follows(core, probabilities(without, settings), sampling)


@pytest.mark.parametrize("temperature", [0.0, 1e-42, 1e-30, 1e-6])
def test_no_temperature_takes_the_largest_logit(core, logits, temperature):
    sampling = Sampling(temperature=temperature)
    assert tokens_of(core, [(3, sampling, {})]) == [logits.argmax()]


def test_penalties_and_bias(core, logits):
    rng = np.random.default_rng(0)
    best = np.argsort(-logits)[:12]
    outputs, expected = [], []
    for _ in range(200):
        history = rng.choice(best, 14).tolist()  # the last two come after the position
        last_n, prompt_length = rng.integers(1, 15), rng.integers(12)
        recent, generated = history[:12][-last_n:], history[prompt_length:12]
        biased, bias = int(rng.choice(best)), rng.uniform(-1, 1)
        scores = logits.copy()
        scores[biased] += bias
        repeat = RepetitionPenaltyLogitsProcessor(1.3)
        scores = repeat(torch.tensor([recent]), torch.from_numpy(scores)[None])[0].numpy()
        times = np.bincount(generated, minlength=300)
        expected.append((scores - 0.15 * times - 0.1 * (times > 0)).argmax())  # OpenAI's formula
        sampling = Sampling(
            temperature=0,
            repeat_penalty=1.3,
            repeat_last_n=last_n,
            frequency_penalty=0.15,
            presence_penalty=0.1,
            logit_bias=[(biased, bias)],
        )
        outputs.append((12, sampling, {"history": history, "prompt_length": prompt_length}))
    assert len(set(expected)) > 3
    assert tokens_of(core, outputs) == expected


def test_logprobs_are_the_models_own(core, logits):
    sampling = Sampling(temperature=0.01, top_p=0.2, logit_bias=[(9, 50.0)], logprobs=5)
    finished = sample(core, [(3, sampling, {}), (3, sampling, {"scored": 11})])
    expected = log_softmax(logits)
    assert finished.tokens == [9, 11]
    assert [finished.logprobs[n].value for n in (0, 1)] == pytest.approx(
        expected[[9, 11]], abs=1e-5
    )
    best = np.argsort(-expected)[:5]
    assert finished.logprobs[0].top == [(t, pytest.approx(expected[t], abs=1e-5)) for t in best]


def test_a_sample_depends_on_seed_choice_and_position_alone(core):
    def run(seed, choice, positions):
        return tokens_of(
            core, [(position, Sampling(seed), {"choice": choice}) for position in positions]
        )

    first = run(1, 0, range(40))
    assert run(1, 0, range(39, 19, -1)) == first[:19:-1]
    assert first not in (run(2, 0, range(40)), run(1, 1, range(40)))
    assert run(1, 1, range(40)) != run(2, 0, range(40))

"""The whole program on 64-bit Arm, under qemu-user."""

import pickle
import subprocess

import numpy as np
import pytest

from testing.api import Api, C, together
from testing.core import relative_error
from testing.processes import ROOT
from tests.support import arm
from tests.support.accuracy import PROSE, compare_logits
from tests.support.families import FAMILIES, TOKENS, TOLERANCE, write_family
from tests.support.models import reference, reference_logits

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800), pytest.mark.usefixtures("installed")]
WITH_DOT_PRODUCTS, WITHOUT = "neoverse-n1", "cortex-a72"


@pytest.fixture(scope="module")
def installed(testrun_uid):
    arm.install(testrun_uid)


def python(*arguments, given=b""):
    command = [*arm.python_on(WITH_DOT_PRODUCTS), *arguments]
    done = subprocess.run(command, cwd=ROOT, input=given, stdout=subprocess.PIPE)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    return done.stdout


def logits(path, tokens, *runs):
    """For each run, which is a dict of `chunks` and the options of Core."""
    given = pickle.dumps((tokens, [{"path": path, "kernels": "neon", **run} for run in runs]))
    return pickle.loads(python("-m", "tests.support.print_logits", given=given))


@pytest.mark.parametrize("name", ["matrices", "attention"])
def test_the_tests_of_single_kernels_pass(name):
    python("-m", "pytest", f"tests/core/test_{name}.py", "-k", "not transformers")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_transformers(tmp_path, name):
    folder = write_family(tmp_path, name)
    expected = reference_logits(reference(folder), TOKENS)
    assert relative_error(logits(folder, TOKENS, {})[0], expected) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "qwen3_5"])
def test_chunks_threads_and_stages_change_nothing_in_either_cache(tmp_path, name):
    tokens = np.random.default_rng(2).integers(2, 259, 600).tolist()  # into a second segment
    split = {"threads": 4, "cuts": [2], "chunks": [1, 2, 250, 255, 1, 1, 5, 1, 30, 4, 50]}
    runs = [{"cache_type": t, **run} for t in ("f16", "q8_0") for run in ({"threads": 1}, split)]
    halves, halves_split, coded, coded_split = logits(write_family(tmp_path, name), tokens, *runs)
    assert np.array_equal(halves_split, halves)
    assert np.array_equal(coded_split, coded)
    assert 0 < relative_error(coded, halves) < 0.03


def test_the_real_model_at_q8_0_agrees_with_transformers(smol, smol_gguf, smol_tokenizer):
    tokens = smol_tokenizer.encode(PROSE).ids[:1001]
    expected = reference_logits(reference(smol), tokens[:-1])
    # Emulated, one window of all the rows would outlast the wait for a window.
    (found,) = logits(smol_gguf, tokens[:-1], {"chunks": [100] * 10})
    off, divergence = compare_logits(found, expected, tokens)
    assert off < 0.015
    assert divergence <= 0.002


@pytest.mark.parametrize(("cpu", "kernels"), [(WITH_DOT_PRODUCTS, "neon"), (WITHOUT, "portable")])
def test_a_server_picks_its_kernels_and_a_seed_gives_one_text(processes, tiny, cpu, kernels):
    arguments = ("serve", "-m", tiny, "--quantize", "q4_0", "--port", 0)
    api = Api(processes.start(*arm.python_on(cpu), "-m", "bellpull", *arguments).ready())
    body = {"prompt": "a" * 40, "max_tokens": 20, "temperature": 1, "ignore_eos": True}
    assert f"-{kernels}-" in api.ask(C, **body)["system_fingerprint"]
    calls = [lambda seed=seed: api.text(**body, seed=seed) for seed in range(4)]
    alone = [call() for call in calls]
    assert len(set(alone)) == 4
    assert together(calls) == alone

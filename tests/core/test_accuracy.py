"""The real model on 1,000 tokens of Python's language reference, against float32 transformers.

Run with -n0 -s to see the figures.
"""

import pytest
from tokenizers import Tokenizer

from bellpull import _core
from testing.core import Core
from tests.support.accuracy import PROSE, compare_logits
from tests.support.models import convert, read_weights, reference, reference_logits

FASTEST, *SLOWER = _core.instruction_sets()


@pytest.fixture(scope="module")
def tokens(smol_tokenizer):
    return smol_tokenizer.encode(PROSE).ids[:1001]


@pytest.fixture(scope="module")
def exact(smol, tokens):
    return reference_logits(reference(smol), tokens[:-1])


def compare(core, expected_logits, tokens):
    return compare_logits(core.logits(tokens[:-1], [250] * 4), expected_logits, tokens)


def test_bf16(smol, exact, tokens):
    off, divergence = compare(Core(smol), exact, tokens)
    assert off < 0.005
    assert divergence < 1e-4


@pytest.mark.parametrize(
    "kernels", [FASTEST, *(pytest.param(name, marks=pytest.mark.full) for name in SLOWER)]
)
def test_q8_0(smol_gguf, exact, tokens, kernels):
    off, divergence = compare(Core(smol_gguf, kernels), exact, tokens)
    assert off < 0.015
    assert divergence <= 0.002


def test_the_8_bit_cache(smol, exact, tokens):
    off, divergence = compare(Core(smol, cache_type="q8_0"), exact, tokens)
    assert off < 0.005
    assert divergence <= 0.002


@pytest.mark.full
def test_q4_0_against_the_same_weights(smol, tokens, tmp_path):
    path, weights = convert(smol, tmp_path / "smol.gguf", "Q4_0")
    expected = reference_logits(reference(smol, weights), tokens[:-1])
    assert compare(Core(path), expected, tokens)[0] < 0.015


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q4_0", "Q8_0"])
def test_llama_cpps_files_against_the_same_weights(peers, smol, tokens, kind):
    path = peers / f"gguf/SmolLM2-135M-Instruct-{kind}.gguf"
    expected = reference_logits(reference(smol, read_weights(path, smol)), tokens[:-1])
    assert compare(Core(path), expected, tokens)[0] < 0.015


@pytest.mark.full
def test_k_types_at_a_real_size_against_the_same_weights(peers, tokens):
    """The small model's width is no multiple of 256, so its Q4_K_M file has few K types."""
    name = "SmolLM2-1.7B-Instruct"
    folder, path = peers / "models" / name, peers / f"gguf/{name}-Q4_K_M.gguf"
    expected = reference_logits(reference(folder, read_weights(path, folder)), tokens[:-1])
    off, divergence = compare(Core(path), expected, tokens)
    assert off < 0.015
    assert divergence <= 0.002


@pytest.mark.full
def test_granite_moe_at_q8_0_from_its_folder_and_from_llama_cpps_file(peers):
    name = "granite-3.1-1b-a400m-instruct"
    folder = peers / "models" / name
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROSE).ids[:1001]
    expected = reference_logits(reference(folder), tokens[:-1])
    assert compare(Core(folder, quantize="q8_0"), expected, tokens)[0] < 0.015
    assert (
        compare(Core(peers / f"gguf/{name}-Q8_0.gguf", expert_slots=125), expected, tokens)[0]
        < 0.015
    )

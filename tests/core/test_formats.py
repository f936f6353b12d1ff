"""Whole models in any mixture of types, on every instruction set, against transformers."""

import numpy as np
import pytest
import torch

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import FLOAT_TYPES
from testing.blocks import ALL_TYPES
from testing.core import Core, relative_error
from tests.support.models import convert, reference, reference_logits, write_tiny

TOKENS = np.random.default_rng(1).integers(0, 300, 70).tolist()
# What rounding the cache to 16 bits, and the activations to 8, may cost.
FLOAT_ERROR, CODED_ERROR = 0.002, 0.03
CODED = [kind for kind in ALL_TYPES if kind not in FLOAT_TYPES]
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def assert_agrees(path, expected, limit, **options):
    for kernels in _core.instruction_sets():
        assert relative_error(Core(path, kernels, **options).logits(TOKENS), expected) < limit, (
            kernels
        )


@pytest.mark.parametrize(
    "kinds",
    [*FLOAT_TYPES, "Q8_0", "Q4_K", CODED, ALL_TYPES[::-1]],
    ids=lambda kinds: str(kinds)[:16],
)
def test_gguf_types_agree_with_the_gguf_packages_dequantisation(tiny, tmp_path, kinds):
    path, weights = convert(tiny, tmp_path / "tiny.gguf", kinds)
    limit = FLOAT_ERROR if kinds in FLOAT_TYPES else CODED_ERROR
    assert_agrees(path, reference_logits(reference(tiny, weights), TOKENS), limit)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": torch.bfloat16, "max_shard_size": "500KB"},
        {"dtype": torch.float16, "tie_word_embeddings": True},
        {"head_dim": 80, "num_attention_heads": 4, "num_key_value_heads": 1},
        {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2},
        {"head_dim": 16, "hidden_size": 224, "num_attention_heads": 14},
        {"rope_parameters": LLAMA3},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ],
    ids=["sharded", "tied", "head80", "head128", "group7", "llama3", "linear"],
)
def test_safetensors_agree_with_transformers(tmp_path, changes):
    folder = write_tiny(tmp_path, **changes)
    assert_agrees(folder, reference_logits(reference(folder), TOKENS), FLOAT_ERROR)


def test_gguf_rope_factors_give_llama3_scaling(tmp_path):
    folder = write_tiny(tmp_path, rope_parameters=LLAMA3)
    model = reference(folder)
    plain = 5e5 ** (-np.arange(0, 32, 2) / 32)
    factors = (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    path, _ = convert(folder, tmp_path / "a.gguf", "F32", tensors={"rope_freqs.weight": factors})
    assert_agrees(path, reference_logits(model, TOKENS), FLOAT_ERROR)


@pytest.mark.parametrize("kernels", _core.instruction_sets())
def test_attention_across_segments_agrees_with_transformers(tiny, kernels):
    tokens = np.random.default_rng(2).integers(0, 300, 1100).tolist()
    expected = reference_logits(reference(tiny), tokens)[-600:]
    assert relative_error(Core(tiny, kernels).logits(tokens)[-600:], expected) < FLOAT_ERROR


def test_quantising_at_load_gives_the_bits_of_a_q8_0_file(tiny, tmp_path):
    path, _ = convert(tiny, tmp_path / "tiny.gguf", "Q8_0")
    assert np.array_equal(Core(tiny, quantize="q8_0").logits(TOKENS), Core(path).logits(TOKENS))


def test_quantising_at_load_to_q4_0_keeps_the_head_at_q8_0(tiny, tmp_path):
    weights = convert(tiny, tmp_path / "4.gguf", "Q4_0")[1]
    weights["lm_head.weight"] = convert(tiny, tmp_path / "8.gguf", "Q8_0")[1]["lm_head.weight"]
    expected = reference_logits(reference(tiny, weights), TOKENS)
    assert_agrees(tiny, expected, CODED_ERROR, quantize="q4_0")


def test_a_stage_loads_only_its_own_layers(tiny):
    stored = sum(w.numel() for w in reference(tiny).parameters() if w.ndim == 2)
    assert Core(tiny, cuts=[1, 3]).loading.weights == stored

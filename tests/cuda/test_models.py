"""Whole models on the GPU, against the CPU, and the promise of the same bits under any load."""

import numpy as np
import pytest
import torch
from msgspec.structs import astuple

from bellpull_schemas.window import (
    Copy,
    Pool,
)
from testing.core import Core, add_output, add_span, new_window, relative_error
from tests.families.test_transfers import check_handoff, check_transfer
from tests.support.families import FAMILIES, TOKENS, WINDOW, write_family
from tests.support.models import convert, reference, reference_logits

PROMPT = TOKENS[: WINDOW + 11]
EXPERT_COUNTS = ("num_local_experts", "num_experts", "num_experts_per_tok", "top_k_experts")


def assert_close(found, expected, tolerance=0.01):
    errors = [relative_error(own, other) for own, other in zip(found, expected, strict=True)]
    assert max(errors) < tolerance


def add_neighbours(window):
    add_span(window, [7], 0, [100], [100], 1)
    add_span(window, [8, 9, 10], 0, [101], [101], 2)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_the_cpus_logits(gpu, tmp_path, name):
    """All experts are used, or a rounding could tip a choice. test_kernels.py checks those."""
    counts = {key: 2 for key in EXPERT_COUNTS if FAMILIES[name].get(key)}
    folder = write_family(tmp_path, name, dtype=torch.float16, **counts)
    assert_close(Core(folder, device="cuda").logits(PROMPT), Core(folder).logits(PROMPT))


@pytest.mark.parametrize("name", ["mistral", "qwen3_5_moe", "gemma4", "gemma4_moe", "gpt_oss"])
def test_chunks_neighbours_stages_and_an_expert_cache_change_no_bit(two_gpus, tmp_path, name):
    folder = write_family(tmp_path, name)
    slots = 5 if "moe" in name or name == "gpt_oss" else None
    whole = Core(folder, device="cuda", expert_slots=slots and 1).logits(PROMPT)
    split = Core(folder, device=two_gpus, cuts=[1], expert_slots=slots)
    chunks, pages = [17, 1, 25, 2, 1, 1, 1], [9, 3, 40, 2]
    assert np.array_equal(split.logits(PROMPT, chunks, pages, beside=add_neighbours), whole)


@pytest.mark.parametrize("device", ["cuda,cpu,cuda", "cpu,cuda,cpu"])
def test_stages_on_a_gpu_and_on_the_cpu(gpu, tmp_path, device):
    folder = write_family(tmp_path, "gemma4")
    found = Core(folder, device=device, cuts=[1, 2]).logits(PROMPT, [40, 7, 1])
    assert_close(found, Core(folder).logits(PROMPT))


def test_a_mixture_of_types_with_the_8_bit_cache(gpu, tiny, tmp_path):
    path, _ = convert(tiny, tmp_path / "mixed.gguf", ["Q4_K", "Q6_K", "Q8_0", "Q5_0", "BF16"])
    found, expected = (Core(path, device=d, cache_type="q8_0") for d in ("cuda", "cpu"))
    # The CPU's 8-bit activations make most of the difference.
    assert_close(found.logits(PROMPT[:16]), expected.logits(PROMPT[:16]), 0.05)


def test_copied_pages_and_states_carry_a_sequence_on(gpu, tmp_path):
    for name, pool in (("qwen3_5", Pool.STATES), ("gemma3", Pool.SLIDING_PAGES)):
        core = Core(write_family(tmp_path / name, name), device="cuda")
        expected = core.logits(PROMPT[:12])
        core.logits(PROMPT[:10])

        def copy(window, pool=pool):
            window.copies = [Copy(Pool.PAGES, 0, 5), Copy(pool, 0, 5)]

        found = core.logits(PROMPT[:12], pages=[5], start=10, beside=copy, state=5)
        assert np.array_equal(found, expected[10:])


def test_a_lone_row_sees_what_another_sequence_stores_in_the_same_window(gpu, tiny):
    core = Core(tiny, device="cuda")
    expected = core.logits(PROMPT[:17])[16]
    for page in range(2, 8):  # blocks run in any order
        core.logits(PROMPT[:15], pages=[page])

        def fill_page(window, page=page):
            add_span(window, PROMPT[15:16], 15, [page])

        found = core.logits(PROMPT[:17], pages=[page, 9], start=16, beside=fill_page)
        assert np.array_equal(found[0], expected)


def test_only_the_rows_that_have_outputs_reach_the_head(gpu, tiny):
    core = Core(tiny, device="cuda")
    window = new_window(keep_logits=True)
    add_span(window, PROMPT[:8], 0, [0])
    add_output(window, 5, 6)
    no_outputs = new_window()
    add_span(no_outputs, PROMPT[:3], 0, [1])
    finished = core.run(no_outputs, window)
    assert not finished[0].error
    assert finished[1].vectors[0] == core.logits(PROMPT[:6])[5].tobytes()


def test_an_expert_cache_counts_its_misses_and_uploads(gpu, tmp_path):
    folder = write_family(tmp_path, "gpt_oss")
    resident, cached = Core(folder, device="cuda"), Core(folder, device="cuda", expert_slots=3)

    def window_of(core):
        return core.run(add_span(new_window(), [5], 0, [0], [0]))[0]

    lookups = window_of(resident).lookups[0].hits
    assert astuple(window_of(cached).lookups[0]) == (0, lookups, 3 * cached.experts.slot_bytes)
    assert astuple(window_of(cached).lookups[0]) == (3, lookups - 3, 0)
    assert_close(cached.logits(PROMPT[:9], [6, 1, 1, 1]), resident.logits(PROMPT[:9]))


@pytest.mark.full
@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 0.003), ("q8_0", 0.1)])
def test_a_real_model_has_transformers_logits(gpu, smol, smol_tokenizer, quantize, tolerance):
    tokens = smol_tokenizer.encode("The capital of France is Paris, and").ids
    found = Core(smol, device="cuda", quantize=quantize).logits(tokens)
    assert relative_error(found, reference_logits(reference(smol), tokens)) < tolerance


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_exported_pages_and_states_go_on_elsewhere_with_the_same_bits(gpu, tmp_path, name):
    check_transfer(write_family(tmp_path, name), device="cuda", cache_type="q8_0")


def test_a_hand_off_leaves_a_gpu_as_bytes_and_enters_another(gpu, tmp_path):
    check_handoff(write_family(tmp_path, "gemma4"), device="cuda")

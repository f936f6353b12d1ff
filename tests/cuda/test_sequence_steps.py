"""Latent and sparse attention, states with drafts and the draft layer, on CUDA."""

import numpy as np
import pytest

from testing.core import Core, add_span, relative_error
from tests.support.draft_layers import add_draft_layer
from tests.support.drafting import assert_wrong_drafts_leave_no_trace, drafted
from tests.support.families import FULL, TOKENS, write_family

SHORT = {"num_hidden_layers": 2}
SETTINGS = {
    "deepseek": SHORT,
    "qwen4": SHORT
    | {"layer_types": ["linear_attention", FULL], "ple_layer_ids": [1], "indexer_budget": 8},
}


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("name", SETTINGS)
def test_the_cpus_logits_with_the_same_bits_in_any_chunks(gpu, tmp_path, name, cache_type):
    def beside(window):
        add_span(window, TOKENS[:3], 0, [100], [100], 1)

    folder, tokens = write_family(tmp_path, name, **SETTINGS[name]), TOKENS[:52]
    core = Core(folder, device="cuda", cache_type=cache_type)
    whole, expected = core.logits(tokens), Core(folder, cache_type=cache_type).logits(tokens)
    # A rounding may tip a row's choice of experts, or of positions.
    assert np.quantile(list(map(relative_error, whole, expected)), 0.8) < 0.01
    assert np.array_equal(
        core.logits(tokens, [17, 1, 31, 2, 1], [9, 3, 7, 2], beside=beside), whole
    )


def test_drafts_and_the_draft_layer(gpu, tmp_path):
    folder = write_family(tmp_path / "model", "qwen4", **SETTINGS["qwen4"])
    assert_wrong_drafts_leave_no_trace(Core(folder, device="cuda"), 24)
    add_draft_layer(folder, "qwen4")
    on_gpu, on_cpu = (
        drafted(Core(folder, device=d), TOKENS[:24], [(2, 1), (0, 0)]) for d in ("cuda", "cpu")
    )
    assert on_gpu == on_cpu

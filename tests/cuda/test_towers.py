"""Vision towers, multimodal RoPE and whole images on the GPU, against the CPU."""

import numpy as np
import pytest

from testing.core import relative_error
from tests.support.seeing import Loaded
from tests.support.towers import picture, tower_folder

CONTENT = ["Look:", picture(50, 36), "Well?"]
FULL = pytest.mark.full


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_vl",
        *(pytest.param(name, marks=FULL) for name in ("qwen3_5", "qwen4", "gemma3", "gemma4")),
        "gemma4_moe",
        pytest.param("gemma4_unified", marks=FULL),
    ],
)
def test_images_give_the_cpus_logits_and_the_same_bits_on_two_stages(two_gpus, name):
    folder, small = tower_folder(name), {"image_max_tokens": 12, "batch": 2}
    found = Loaded(folder, device="cuda:0", **small).logits(CONTENT)[1]
    expected = Loaded(folder, **small).logits(CONTENT)[1]
    # A rounding may tip a row's choice of experts.
    assert np.quantile(list(map(relative_error, found, expected)), 0.8) < 0.01
    split = Loaded(folder, device=two_gpus, layer_split="1", **small)
    assert np.array_equal(split.logits(CONTENT, 9)[1], found)

"""FP8, AWQ and GPTQ folders on the GPU, against the CPU."""

import pytest

from testing.core import Core, relative_error
from tests.support.families import TOKENS, write_family
from tests.support.quantised import awq, fp8, gptq, quantise_folder


@pytest.mark.parametrize(
    "scheme", [fp8([128, 128]), awq(32), gptq(4, 32, desc_act=True)], ids=["fp8", "awq", "gptq"]
)
def test_a_quantised_folder_has_the_cpus_logits(gpu, tmp_path, scheme):
    """Both experts are used, or a rounding could tip the choice."""
    sizes = {"num_experts": 2, "num_hidden_layers": 2, "hidden_size": 256}
    source = write_family(tmp_path / "source", "qwen3_moe", **sizes)
    folder, _ = quantise_folder(source, tmp_path, scheme)
    found = Core(folder, device="cuda").logits(TOKENS[:8])
    assert relative_error(found, Core(folder).logits(TOKENS[:8])) < 0.03

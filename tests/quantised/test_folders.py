"""Whole quantised folders, against the same weights as floats."""

import json

import numpy as np
import pytest

from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.weights.folder import read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.packed_formats import tensors_of
from bellpull.engine.models import describe
from testing.core import Core, relative_error
from tests.families.test_converted import converted
from tests.support.adapters import with_adapters, write_adapter
from tests.support.families import FAMILIES, TOKENS, write_family
from tests.support.models import reference_logits
from tests.support.quantised import awq, compressed, fp8, gptq, quantise_folder

PROMPT = TOKENS[:48]
TOLERANCE = 0.05  # of the logits' spread; it is for rounding activations to 8 bits
W4A16 = compressed("pack-quantized", num_bits=4, group_size=32)
FP8 = fp8([128, 128])


def matrices(folder):
    return Weights(describe(read_folder(folder)), None).matrices


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_loads_in_fp8_and_in_four_bits(tmp_path, name):
    source = write_family(tmp_path / "source", name)
    in_four_bits = (awq(32), gptq(4, 32), W4A16)[[*FAMILIES].index(name) % 3]
    for scheme in (FP8, in_four_bits):
        folder, floats = quantise_folder(source, tmp_path / scheme.config["quant_method"], scheme)
        for own, other in zip(matrices(folder), matrices(floats), strict=True):
            assert np.array_equal(own.tensor.floats(), other.tensor.floats()), own.tensor.name
        # A rounding may tip the choice of an expert, or the sign of a recurrent head's first
        # output. So each token is run alone, and the closer ones are judged.
        cores = Core(folder), Core(floats)
        errors = [relative_error(*(core.logits([t]) for core in cores)) for t in PROMPT[:9]]
        assert 0 < np.percentile(errors, 25) < 2 * TOLERANCE


@pytest.mark.parametrize("scheme", [FP8, awq(32)], ids=["fp8", "awq"])
def test_an_expert_cache_changes_no_bit(tmp_path, scheme):
    folder, _ = quantise_folder(write_family(tmp_path / "source", "qwen3_moe"), tmp_path, scheme)
    assert np.array_equal(Core(folder, expert_slots=5).logits(PROMPT), Core(folder).logits(PROMPT))


def test_an_adapter_for_the_original_model_applies(tiny, tmp_path):
    folder, floats = quantise_folder(tiny, tmp_path, awq(128))
    adapter = write_adapter(tiny, tmp_path / "lora")
    expected = reference_logits(with_adapters(floats, {adapter: 1.0}), PROMPT)
    core = Core(folder, loras=[adapter])
    assert relative_error(core.logits(PROMPT, adapters=core.picked(lora=1.0)), expected) < TOLERANCE
    assert relative_error(core.logits(PROMPT), expected) > 5 * TOLERANCE


def test_the_settings_may_be_in_the_text_config(tiny, tmp_path):
    folder, _ = quantise_folder(tiny, tmp_path, W4A16)
    expected = Core(folder).logits(PROMPT)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] = {"quantization_config": config.pop("quantization_config")}
    (folder / "config.json").write_text(json.dumps(config))
    assert np.array_equal(Core(folder).logits(PROMPT), expected)


@pytest.mark.full
@pytest.mark.parametrize(
    "scheme",
    [
        gptq(4, 32, sym=False, desc_act=True),
        gptq(8, 64, sym=False, checkpoint_format="gptq_v2"),
        gptq(8, 32),
        FP8,
    ],
)
def test_llama_cpps_converter_finds_the_same_weights(peers, tmp_path, scheme):
    folder, _ = quantise_folder(write_family(tmp_path / "source", "qwen3"), tmp_path, scheme)
    theirs, ours = read_gguf(converted(peers, folder)).tensors, tensors_of(read_folder(folder))
    for own, other in (("mlp.down_proj", "ffn_down"), ("self_attn.q_proj", "attn_q")):
        found = ours[f"model.layers.1.{own}.weight"].floats()
        assert np.array_equal(found, theirs[f"blk.1.{other}.weight"].floats())

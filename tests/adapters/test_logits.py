"""Logits with adapters, against peft's."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from bellpull import _core
from bellpull.errors import SetupError
from testing.core import Core, add_span, relative_error
from tests.support.adapters import convert_adapter, with_adapters, write_adapter
from tests.support.families import TOKENS, write_family
from tests.support.models import convert, reference_logits, write_tiny

PROMPT = TOKENS[:40]
TOLERANCE = 0.004


def assert_adapted(core, expected, tolerance=TOLERANCE, **scales):
    error = relative_error(core.logits(PROMPT, adapters=core.picked(**scales)), expected)
    assert error < tolerance < relative_error(core.logits(PROMPT), expected) / 5


@pytest.mark.parametrize(
    "scales", [{"wide": 1}, {"usual": 1}, {"odd": 1}, {"wide": 0.5, "odd": -1}]
)
def test_adapters_have_pefts_logits_with_every_set_of_kernels(tiny, adapters, scales):
    peft = with_adapters(tiny, {adapters[name]: scale for name, scale in scales.items()})
    expected = reference_logits(peft, PROMPT)
    for kernels in _core.instruction_sets():
        assert_adapted(Core(tiny, kernels, loras=adapters.values()), expected, **scales)


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma3", "gemma4", "qwen3_5", "gpt_oss"])
def test_another_familys_matrices_are_found(tmp_path, name):
    model = write_family(tmp_path / "model", name)
    targets = {"target_modules": ["q_proj", "k_proj", "o_proj"]} if name == "gpt_oss" else {}
    adapter = write_adapter(model, tmp_path / "a", strength=0.05, **targets)
    expected = reference_logits(with_adapters(model, {adapter: 1}), PROMPT)
    assert_adapted(Core(model, loras=[adapter]), expected, a=1)


def test_either_may_be_a_folder_or_a_gguf_file(tiny, adapters, tmp_path):
    expected = reference_logits(with_adapters(tiny, {adapters["wide"]: 1}), PROMPT)
    file = convert_adapter(tiny, adapters["wide"], tmp_path / "wide.gguf")
    converted, _ = convert(tiny, tmp_path / "m.gguf", "F32")
    for model, adapter in ((tiny, file), (converted, file), (converted, adapters["wide"])):
        assert_adapted(Core(model, loras=[adapter]), expected, wide=1)


def test_llama_cpps_own_file_agrees(peers, tiny, adapters, tmp_path):
    script = [peers / "venv/bin/python", peers / "src/llama/convert_lora_to_gguf.py"]
    file = tmp_path / "wide.gguf"
    subprocess.run([*script, adapters["wide"], "--base", tiny, "--outfile", file], check=True)
    expected = reference_logits(with_adapters(tiny, {adapters["wide"]: 1}), PROMPT)
    assert_adapted(Core(tiny, loras=[file]), expected, wide=1)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_a_real_model_with_an_adapter_is_as_close_as_without(smol, tmp_path, quantize):
    adapter = write_adapter(smol, tmp_path / "a", strength=0.1)
    peft, core = with_adapters(smol, {adapter: 1}), Core(smol, quantize=quantize, loras=[adapter])
    expected = reference_logits(peft, PROMPT)
    with peft.disable_adapter():
        plain_error = relative_error(core.logits(PROMPT), reference_logits(peft, PROMPT))
    assert_adapted(core, expected, 1.5 * plain_error, a=1)


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_neighbours_chunks_threads_and_stages_change_no_bit(tiny, adapters, quantize):
    split = Core(tiny, threads=2, cuts=[1], quantize=quantize, loras=adapters.values())

    def neighbours(window):
        add_span(window, [7], 0, [100], adapters=split.picked(odd=1))
        add_span(window, [8, 9], 0, [101])
        add_span(window, [8, 9, 10], 0, [102], adapters=split.picked(wide=2, usual=1))

    for scales in ({}, {"wide": 1}, {"usual": 1, "odd": 0.5}):
        alone = Core(tiny, threads=1, quantize=quantize, loras=[adapters[n] for n in scales])
        expected = alone.logits(PROMPT, adapters=alone.picked(**scales))
        more = {"beside": neighbours, "adapters": split.picked(**scales)}
        assert np.array_equal(split.logits(PROMPT, [17, 1, 20, 1, 1], **more), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "`use_dora`.*merge the adapter"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "the type 'IA3'"),
        ({"init_lora_weights": "pissa"}, "changes the model's own weights"),
        ({"alpha_pattern": {"(": 1}}, "unusable alpha_pattern"),
    ],
)
def test_more_than_a_plain_adapter_is_refused(tiny, adapters, tmp_path, change, cause):
    path = shutil.copytree(adapters["usual"], tmp_path / "a") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SetupError, match=cause):
        Core(tiny, loras=[path.parent])


def test_what_is_not_this_models_adapter_is_refused(tiny, adapters, tmp_path):
    for model, given, cause in (
        (write_tiny(tmp_path / "thin", hidden_size=128), [adapters["usual"]], "for another model"),
        (write_tiny(tmp_path / "short", num_hidden_layers=2), [adapters["usual"]], "lacks"),
        (tiny, [tiny], "has no adapter_config.json"),
        (tiny, [tiny / "model.safetensors"], "is not a LoRA adapter"),
        (tiny, [tmp_path / "absent"], "does not exist"),
        (tiny, [adapters["usual"]] * 2, "which is taken"),
    ):
        with pytest.raises(SetupError, match=cause):
            Core(model, loras=given)

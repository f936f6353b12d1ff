"""What publishers add to a plain model: other model types, banned tokens and NVFP4's factors."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bellpull import _core
from testing.api import Api
from testing.core import Core, relative_error
from tests.engine.test_model_files import open_model, refusal
from tests.support.families import TOKENS, TOLERANCE
from tests.support.models import convert, reference, reference_logits
from tests.support.published import gguf_with_factors, write_gemma4_unified


def test_gemma4_unified_agrees_with_transformers(tmp_path):
    folder = write_gemma4_unified(tmp_path)
    expected = reference_logits(reference(folder), TOKENS)
    assert relative_error(Core(folder).logits(TOKENS), expected) < TOLERANCE


def greedy(folder, prompt):
    generated = reference(folder).generate(torch.tensor([prompt]), max_new_tokens=12)
    return generated[0, len(prompt) :].tolist()


def suppress(folder, tokens):
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens}))


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_suppressed_tokens_are_never_sampled(processes, tiny, tmp_path, kind):
    model = folder = shutil.copytree(tiny, tmp_path / "model")
    banned = [*greedy(folder, TOKENS[:20]), 1, 999]  # the text's end, and one past the vocabulary
    suppress(folder, banned)
    expected = greedy(folder, TOKENS[:20])
    if kind == "gguf":
        metadata = {"tokenizer.ggml.suppress_tokens": banned}
        model, _ = convert(folder, tmp_path / "model.gguf", "F32", metadata)
    api = Api(processes.stack("memory", ("-m", model)))
    body = {"prompt": TOKENS[:20], "n_predict": 12, "temperature": 0, "return_tokens": True}
    assert api.ask("/completion", **body)["tokens"] == expected
    assert api.ask("/completion", **body, logit_bias=[[banned[0], 100]])["tokens"] == expected


def test_suppressed_tokens_count_in_the_fingerprint(tiny, tmp_path):
    suppress(folder := shutil.copytree(tiny, tmp_path / "model"), [5])
    assert open_model(folder).fingerprint != open_model(tiny).fingerprint
    suppress(folder, "five")
    assert "generation_config.json is not valid" in refusal(folder)


def test_each_nvfp4_matrix_is_multiplied_by_its_factor(tiny, tmp_path):
    weights = gguf_with_factors(tiny, path := tmp_path / "model.gguf")
    expected = reference_logits(reference(tiny, weights), TOKENS[:40])
    rounded = shutil.copytree(tiny, tmp_path / "rounded")
    save_file({n: torch.from_numpy(w) for n, w in weights.items()}, rounded / "model.safetensors")
    for kernels in _core.instruction_sets():
        # Any quantised type rounds the activations to 8 bits.
        at_q8_0 = Core(rounded, kernels, quantize="q8_0").logits(TOKENS[:40])
        core = Core(path, kernels)
        whole = core.logits(TOKENS[:40])
        assert relative_error(whole, expected) < relative_error(at_q8_0, expected) < 0.1
        assert np.array_equal(core.logits(TOKENS[:40], chunks=[1, 30, 2, 7]), whole)


def test_each_expert_is_multiplied_by_its_own_factor(family, tmp_path):
    folder = shutil.copytree(family("mixtral"), tmp_path / "model")
    weights, stacks, random = load_file(folder / "model.safetensors"), {}, np.random.default_rng(0)
    for layer in range(4):
        for ours, theirs in {"gate": "w1", "up": "w3", "down": "w2"}.items():
            name = f"model.layers.{layer}.block_sparse_moe.experts.{{}}.{theirs}.weight"
            stack = np.stack([weights.pop(name.format(expert)) for expert in range(6)])
            factors = random.uniform(0.1, 10, 6).astype("f4")
            stacks[f"blk.{layer}.ffn_{ours}_exps.weight"] = stack / factors[:, None, None]
            stacks[f"blk.{layer}.ffn_{ours}_exps.scale"] = factors
    save_file(weights, folder / "model.safetensors")
    counts = {"llama.expert_count": 6, "llama.expert_used_count": 2}
    path, _ = convert(folder, tmp_path / "model.gguf", "F32", counts, stacks)
    expected = reference_logits(reference(family("mixtral")), TOKENS)
    for slots in (None, 7):
        assert relative_error(Core(path, expert_slots=slots).logits(TOKENS), expected) < TOLERANCE


def test_factors_that_do_not_fit_their_matrix_are_refused(tiny, tmp_path):
    extra = {"blk.0.attn_q.scale": np.ones(256, "f4")}
    path, _ = convert(tiny, tmp_path / "model.gguf", "Q8_0", tensors=extra)
    assert "blk.0.attn_q.scale is not one F32 for each matrix" in refusal(path)


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"quant_algo": "NVFP4"}, "another program ('NVFP4')"),
        ({"group_size": 64, "bits": 4}, "another program"),  # MLX
        (None, "is U8, which is not supported"),
    ],
)
def test_a_folder_of_packed_weights_is_refused_as_quantised(tiny, tmp_path, stated, cause):
    folder = shutil.copytree(tiny, tmp_path / "model")
    packed = {"model.layers.0.mlp.up_proj.weight": torch.zeros(512, 128, dtype=torch.uint8)}
    save_file(load_file(tiny / "model.safetensors") | packed, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    assert cause in refusal(folder)

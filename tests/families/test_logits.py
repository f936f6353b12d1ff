"""Each family against transformers, on a prompt that is several windows long."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bellpull import _core
from bellpull.engine import models
from bellpull.errors import SetupError
from testing.core import Core, relative_error
from testing.processes import ROOT
from tests.support.families import FAMILIES, FULL, NULL, SLIDING, TOKENS, TOLERANCE, write_family
from tests.support.models import reference, reference_logits


@pytest.mark.parametrize("name", FAMILIES)
def test_a_folder_agrees_with_transformers(family, name):
    expected = reference_logits(reference(family(name)), TOKENS)
    for kernels in _core.instruction_sets():
        assert relative_error(Core(family(name), kernels).logits(TOKENS), expected) < TOLERANCE


def rope(**changes):
    return lambda config: config["rope_parameters"].update(changes)


def rope_of(layer_type, **changes):
    return lambda config: config["rope_parameters"][layer_type].update(changes)


def setting(**changes):
    return lambda config: config.update(changes)


def tensors(part, value):
    """Makes the tensors with this in their names all one value, at which they do nothing."""
    return {part: value}


DENSE = {"first_k_dense_replace": 4}  # where a rounding would tip a choice of experts
TRAPS = {
    "Llama 3's RoPE": ("llama3", rope(rope_type="default")),
    "a sliding window in every layer": ("mistral", setting(sliding_window=None)),
    "a sliding window's exact length": ("mistral", setting(sliding_window=38)),
    "Granite's embedding factor": ("granite", setting(embedding_multiplier=1.0)),
    "Granite's residual factor": ("granite", setting(residual_multiplier=1.0)),
    "Granite's attention factor": ("granite", setting(attention_multiplier=32**-0.5)),
    "Granite's logit factor": ("granite", setting(logits_scaling=1.0)),
    "biases": ("qwen2", tensors("proj.bias", 0)),
    "YaRN's frequencies": ("qwen2", rope(original_max_position_embeddings=1 << 24)),
    "YaRN's attention factor": ("qwen2", rope(attention_factor=1.0)),
    "head norms": ("qwen3", tensors("k_norm", 1)),
    "renormalised experts": ("qwen3_moe", setting(norm_topk_prob=False)),
    "partial RoPE": ("qwen3_5", rope(partial_rotary_factor=1.0)),
    "norms less 1": ("qwen3_5", tensors("q_norm", 0)),
    "the state's decay": ("qwen3_5", tensors("A_log", -30)),
    "the decay's bias": ("qwen3_5", tensors("dt_bias", 0)),
    "the share that is written": ("qwen3_5", tensors("in_proj_b", 0)),
    "the shared expert's gate": ("qwen3_5_moe", tensors("shared_expert_gate", 0)),
    "joined b and a": ("qwen3_next", tensors("in_proj_ba", 0)),
    "the streams' gates": ("qwen4", tensors("input_mix_weight_up", 0)),
    "what each stream is given": ("qwen4", tensors("block_inject_weight", 0)),
    "a norm for each stream": ("qwen4", tensors("hc_norm", 0)),
    "the sigmoid after DeltaNet": ("qwen4", setting(output_gate_type="silu")),
    "the indexer": ("qwen4", setting(indexer_budget=256)),
    "the indexer's groups": ("qwen4", setting(indexer_compress_ratio=2)),
    "the norm of a group's key": ("qwen4", tensors("k_layernorm", 0)),
    "n-grams": ("qwen4", tensors("ngram_embedding.shard_3", 0)),
    "the end of a text cuts n-grams": ("qwen4", setting(eos_token_id=1)),
    "the n-grams' gates": ("qwen4", tensors("ple.key_proj", 0)),
    "the dilated convolution": ("qwen4", tensors("ple.conv1d", 0)),
    "layers without RoPE": ("smollm3", setting(no_rope_layers=[1] * 4)),
    "LongRoPE's long factors": ("phi3", rope(long_factor=[1.0] * 12)),
    "LongRoPE's attention factor": ("phi3", rope(attention_factor=1.0)),
    "Phi's sliding window": ("phi3", setting(sliding_window=None)),
    "queries that grow": ("ministral3", rope(llama_4_scaling_beta=0.0)),
    "the routing's bias": ("glm4", tensors("e_score_correction_bias", 0)),
    "groups of experts": ("glm4", setting(topk_group=4)),
    "the routed experts' factor": ("glm4", setting(routed_scaling_factor=1.0)),
    "interleaved RoPE": ("deepseek", setting(rope_interleave=False)),
    "YaRN's growth of latent scores": ("deepseek", rope(mscale=0.01, mscale_all_dim=0.01)),
    "a RoPE base for sliding layers": ("gemma3", rope_of("sliding_attention", rope_theta=1e6)),
    "scaled RoPE in full layers": ("gemma3", rope_of("full_attention", factor=1.0)),
    "five sliding layers in six": ("gemma3", setting(layer_types=["sliding_attention"] * 6)),
    "the queries' scalar": ("gemma3", setting(query_pre_attn_scalar=48)),
    "norms after a branch": ("gemma3", tensors("post_feedforward_layernorm", 0)),
    "proportional RoPE": ("gemma4", rope_of("full_attention", partial_rotary_factor=1.0)),
    "the soft cap": ("gemma4", setting(final_logit_softcapping=None)),
    "per-layer embeddings": ("gemma4", tensors("embed_tokens_per_layer", 0)),
    "their projection": ("gemma4", tensors("per_layer_model_projection", 0)),
    "layer scalars": ("gemma4", tensors("layer_scalar", 1)),
    "experts' scales": ("gemma4_moe", tensors("per_expert_scale", 1)),
    "sinks": ("gpt_oss", tensors("sinks", -50)),
    "a sliding window in every other layer": (
        "gpt_oss",
        setting(layer_types=["full_attention"] * 4),
    ),
    "experts' biases": ("gpt_oss", tensors("down_proj_bias", 0)),
    "the router's bias": ("gpt_oss", tensors("router.bias", 0)),
    "the clamp": ("gpt_oss", setting(swiglu_limit=1000.0)),
    "YaRN without truncation": ("gpt_oss", rope(truncate=True)),
}


def changed_copy(folder, to, change):
    shutil.copytree(folder, to)
    if callable(change):
        config = json.loads((to / "config.json").read_text())
        change(config)
        (to / "config.json").write_text(json.dumps(config))
        return to
    ((part, value),) = change.items()
    weights = load_file(folder / "model.safetensors")
    flat = {name: torch.full_like(w, value) for name, w in weights.items() if part in name}
    assert flat
    save_file(weights | flat, to / "model.safetensors")
    return to


@pytest.mark.parametrize("trap", TRAPS)
def test_leaving_a_trap_out_would_not_pass(family, tmp_path, trap):
    name, change = TRAPS[trap]
    without = Core(changed_copy(family(name), tmp_path / "a", change)).logits(TOKENS)
    assert relative_error(without, Core(family(name)).logits(TOKENS)) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_5", {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
        ("gemma4", {"global_head_dim": 512, "num_kv_shared_layers": 0}),
        ("qwen4", {"indexer_compress_ratio": 16, "ngram_size": 2, "output_gate_type": "silu"}),
        ("qwen4", {"indexer_compress_ratio": 1, "ple_layer_ids": [1, 3], "norm_topk_prob": False}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 20}),
        ("glm4", {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
        ("deepseek", {"q_lora_rank": NULL, "rope_interleave": False, "first_k_dense_replace": 3}),
        ("deepseek", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64} | DENSE),
        ("deepseek", {"model_type": "glm4_moe_lite"}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"model_type": "ministral", "layer_types": [SLIDING, FULL] * 2}),
    ],
)
def test_other_settings_agree_too(tmp_path, name, changes):
    folder = write_family(tmp_path, name, **changes)
    expected = reference_logits(reference(folder), TOKENS)
    assert relative_error(Core(folder).logits(TOKENS), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("phi3", rope(rope_type="su")),
        ("phi3", rope(rope_type="yarn")),
        ("deepseek", setting(model_type="kimi_k2")),
    ],
)
def test_other_names_for_the_same_model(family, tmp_path, name, change):
    found = Core(changed_copy(family(name), tmp_path / "a", change)).logits(TOKENS)
    assert np.array_equal(found, Core(family(name)).logits(TOKENS))


@pytest.mark.parametrize(("context", "rows"), [(64, 64), (65, 150)])
def test_longrope_has_its_short_factors_if_the_context_is_short(family, context, rows):
    expected = reference_logits(reference(family("phi3")), TOKENS[:rows])
    found = Core(family("phi3"), context=context).logits(TOKENS[:rows], [30, rows - 30])
    assert relative_error(found, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("gemma3", "language_model.model."),
        ("gemma4", "model.language_model."),
        ("mistral", "language_model.model."),
        ("qwen3_5", "model.language_model."),
        ("qwen4", "model.language_model."),
    ],
)
def test_the_text_model_of_a_folder_that_has_others_too(family, tmp_path, name, prefix):
    weights = load_file(family(name) / "model.safetensors")
    weights = {
        key.replace("model.", prefix, key.startswith("model.")): w for key, w in weights.items()
    }
    others = {key: torch.ones(2) for key in ("model.visual.a.weight", "mtp.fc.weight")}
    save_file(weights | others, tmp_path / "model.safetensors")
    text = json.loads((family(name) / "config.json").read_text())
    config = {
        "model_type": {"mistral": "mistral3", "qwen4": "qwen4_exp"}.get(name, name),
        "text_config": text,
    }
    config["tie_word_embeddings"] = text.pop("tie_word_embeddings")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert np.array_equal(Core(tmp_path).logits(TOKENS), Core(family(name)).logits(TOKENS))


def test_gpt_oss_as_it_is_published_in_mxfp4(family, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = shutil.copytree(family("gpt_oss"), tmp_path / "a")
    weights, widened = load_file(folder / "model.safetensors"), {}
    torch.manual_seed(0)
    for name in [name for name in weights if name.endswith(("up_proj", "down_proj"))]:
        experts, columns, rows = weights.pop(name).shape
        shape = (experts, rows, columns // 32)
        blocks = weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = weights[f"{name}_scales"] = torch.randint(121, 123, shape, dtype=torch.uint8)
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy()
    save_file(weights, folder / "model.safetensors")
    expected = reference_logits(reference(family("gpt_oss"), widened), TOKENS)
    # Activations are 8-bit here, which tips some near ties between experts.
    errors = list(map(relative_error, Core(folder).logits(TOKENS), expected))
    assert np.median(errors) < 0.02


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama3", rope(rope_type="longrope"), "longrope"),
        ("deepseek", setting(norm_topk_prob=None), "norm_topk_prob"),
        ("qwen4", setting(eos_token_id=None), "eos_token_id"),
        ("qwen3_next", setting(linear_num_value_heads=3), "value heads"),
        ("qwen2", setting(quantization_config={"quant_method": "awq"}), "'awq'"),
        ("mixtral", setting(num_experts_per_tok=7), "7 of its 6 experts"),
        ("gemma3", setting(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("gemma3", setting(layer_types=["full_attention"]), "too few layers"),
        ("gemma4", setting(num_kv_shared_layers=6), "no earlier one"),
        ("qwen3", setting(model_type="qwen2"), "not supported, such as"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(family, tmp_path, name, change, cause):
    with pytest.raises(SetupError, match=cause):
        Core(changed_copy(family(name), tmp_path / "a", change))


def test_the_manuals_example_of_a_family_works(family, monkeypatch):
    manual = (ROOT / "docs/models.md").read_text()
    exec(manual.split("```python")[1].split("```")[0], example := {})
    monkeypatch.setitem(models.FAMILIES, "qwen3", example["describe"])
    expected = reference_logits(reference(family("qwen3")), TOKENS)
    assert relative_error(Core(family("qwen3")).logits(TOKENS), expected) < TOLERANCE

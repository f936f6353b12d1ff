"""Tiny seeded models in the shapes in which particular publishers ship them."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.families import FULL, SLIDING, SMALL, WINDOW
from tests.support.models import TINY, convert, randomise, write_tiny

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def write_gemma4_unified(folder):
    """With its parts for images and sound."""
    write_tiny(folder)  # for the tokenizer
    text = TINY | SMALL | {"model_type": "gemma4_unified_text", "sliding_window": WINDOW}
    text |= {"layer_types": [SLIDING, FULL] * 2, "global_head_dim": 64}
    text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    text |= {"final_logit_softcapping": 2.0, "moe_intermediate_size": None}
    vision = {"mm_embed_dim": 32, "mm_posemb_size": 4, "output_proj_dims": 32, "patch_size": 2}
    config = AutoConfig.for_model(
        "gemma4_unified",
        text_config=text,
        vision_config=vision,
        audio_config={"audio_embed_dim": 32},
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    randomise(model)
    model.save_pretrained(folder)
    return folder


def gguf_with_factors(folder, path):
    """A Llama in NVFP4 with a factor for each matrix. Returns the weights that it stands for."""
    weights = convert(folder, path, "NVFP4")[1]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, TINY["num_hidden_layers"])
    random, extra = np.random.default_rng(0), {}
    for name in [name for name, values in weights.items() if values.ndim == 2]:
        stem = names.get_name(name.removesuffix(".weight"))
        factor = random.uniform(0.5, 1.5) * weights[name].shape[1] ** -0.5 / weights[name].std()
        extra[f"{stem}.scale"] = np.float32([factor])
        extra[f"{stem}.input_scale"] = np.float32([7])
        weights[name] = weights[name] * np.float32(factor)
    convert(folder, path, "NVFP4", tensors=extra)
    return weights


def _nvfp4(matrix):
    """ModelOpt's tensors for a matrix by their suffixes, and the weights that they stand for."""
    blocks = matrix.reshape(len(matrix), -1, 16)
    # The largest factor that fits would be nearly the same for every random matrix.
    factor = matrix.abs().max() / (6 * 448) * torch.empty(()).uniform_(1, 4)
    scales = (blocks.abs().amax(-1) / 6 / factor).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * factor
    levels = ((blocks / steps).abs()[..., None] - FP4).abs().argmin(-1)
    codes = (levels + 8 * (blocks < 0)).reshape(matrix.shape).to(torch.uint8)
    stored = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales}
    stored |= {"weight_scale_2": factor, "input_scale": torch.tensor(0.3)}
    return stored, (FP4[levels] * blocks.sign() * steps).reshape(matrix.shape)


def _one_matrix_each(name, stack):
    """ModelOpt has no stacks of experts."""
    stem = name.rpartition(".")[0]
    parts = ("gate_proj", "up_proj") if name.endswith("gate_up_proj") else ("down_proj",)
    for expert, joined in enumerate(stack):
        for part, matrix in zip(parts, joined.chunk(len(parts)), strict=True):
            yield f"{stem}.{expert}.{part}.weight", matrix


def quantise_as_modelopt(source, folder):
    """Writes `source` to `folder` in NVFP4, and rounds the weights in `source` to the same."""
    weights, packed = load_file(source / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in weights.items():
        is_stack = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        if not is_stack and not name.endswith(("_proj.weight", "in_proj_qkv.weight")):
            packed[name] = weight
            continue
        for own, matrix in _one_matrix_each(name, weight) if is_stack else [(name, weight)]:
            if ".router." in own or matrix.shape[1] % 64:
                packed[own] = matrix.clone()
                continue
            stored, rounded = _nvfp4(matrix)
            packed |= {own.removesuffix("weight") + suffix: t for suffix, t in stored.items()}
            matrix.copy_(rounded)
    save_file(weights, source / "rounded")
    (source / "rounded").replace(source / "model.safetensors")
    folder.mkdir()
    for path in source.glob("*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    save_file(packed, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder

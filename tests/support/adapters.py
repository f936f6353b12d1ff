"""LoRA adapters with random weights, written by peft and the gguf package."""

import json

import gguf
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file
from transformers import AutoConfig

from tests.support.models import finish, pair_order, reference


def write_adapter(model, folder, seed=0, strength=0.1, base=reference, **config):
    """peft starts B at zero, which would make every adapter agree with any reference."""
    torch.manual_seed(seed)
    config = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | config
    adapted = get_peft_model(base(model), LoraConfig(**config))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=strength)
    adapted.save_pretrained(folder)
    return folder


def with_adapters(model, scales):
    """The model in peft, with these folders' adapters at these scales."""
    first, *others = scales
    adapted = PeftModel.from_pretrained(reference(model), first, first.name)
    for folder in others:
        adapted.load_adapter(folder, folder.name)
    adapted.base_model.set_adapter([folder.name for folder in scales])
    for module in adapted.modules():
        for folder, scale in scales.items() if hasattr(module, "set_scale") else ():
            module.set_scale(folder.name, scale)
    return adapted.eval()


def convert_adapter(model, folder, path):
    config, writer = AutoConfig.from_pretrained(model), gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        module, side, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        rows = pair_order(module, len(values), config.head_dim) if side == "lora_B" else ...
        writer.add_tensor(f"{names.get_name(module)}.weight.{side.lower()}", values[rows])
    finish(writer)
    return path

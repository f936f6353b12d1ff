"""Qwen3.8-Flash-Next at its published sizes, but with few layers, and a reference that reads its
experts and its n-gram table as it needs them."""

import json
import math

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.families import FULL
from tests.support.models import write_tokenizer

SIZES = {
    **{"model_type": "qwen4_exp_text", "vocab_size": 248_320, "hidden_size": 2560},
    **{"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 48, "output_gate_type": "sigmoid"},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
    **{"num_experts": 512, "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640},
    **{"ple_layer_ids": [1], "eos_token_id": 1, "max_position_embeddings": 262_144},
    **{"num_hidden_layers": 2, "layer_types": ["linear_attention", FULL]},
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
SHARDS = 128
POOL = 1 << 22  # random numbers, from which each run of weights is cut at a random place
TABLE = "model.layers.0.ple.ple_embedding."


def _skeleton(**changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES | changes)).eval()


def _hashing(model):
    """The module, with its numbers made anew. It is given a table that only notes the rows."""
    module = model.model.layers[0].ple.ple_embedding
    module.ngram_embedding = torch.nn.Embedding(1, 1)
    module.to_empty(device="cpu")
    model._init_weights(module)
    return module


def _write(file, name, shape, random):
    if len(shape) == 1:
        values = random.uniform(-4, 0, shape) if "A_log" in name else random.uniform(0, 0.5, shape)
        file.write(torch.tensor(values).bfloat16().view(torch.int16).numpy())
        return
    scale = 1 if "embed_tokens" in name else shape[-1] ** -0.5
    pool = (torch.randn(2 * POOL) * scale).bfloat16().view(torch.int16).numpy()
    for left in range(math.prod(shape), 0, -POOL):
        file.write(pool[random.integers(POOL) :][: min(left, POOL)])


def write_real_widths(folder, tokens):
    """The table is a hole in the file, but for the rows that these tokens need."""
    torch.manual_seed(0)
    model, random = _skeleton(), np.random.default_rng(0)
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    rows, width = shapes.pop(f"{TABLE}ngram_embedding.weight")
    hashing = _hashing(model)
    numbers = {TABLE + name: buffer.numpy() for name, buffer in hashing.named_buffers()}
    shards = {
        f"{TABLE}ngram_embedding.shard_{n}.weight": (rows // SHARDS, width) for n in range(SHARDS)
    }
    header, end = {}, 0
    for name, shape in ({n: array.shape for n, array in numbers.items()} | shapes | shards).items():
        kind, size = ("I64", 8) if name in numbers else ("BF16", 2)
        offsets = [end, end := end + size * math.prod(shape)]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    wanted = []
    hashing.ngram_embedding.forward = lambda ids: wanted.append(ids) or ids[..., None]
    hashing(torch.tensor([tokens]), None)
    folder.mkdir(exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.tobytes() for array in numbers.values())
        for name, shape in shapes.items():
            _write(file, name, shape, random)
        table = file.tell()
        file.truncate(table + 2 * rows * width)
        for row in wanted[0].unique().tolist():
            file.seek(table + 2 * row * width)
            file.write(torch.randn(width).bfloat16().view(torch.int16).numpy())
    model.config.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


class _Mapped:
    """Rows of a BF16 tensor in a file, which become floats as they are indexed."""

    def __init__(self, path, offset, shape):
        self._bits = np.memmap(path, np.int16, "r", offset, tuple(shape))

    def __getitem__(self, index):
        bits = self._bits[index.numpy() if torch.is_tensor(index) else index]
        return torch.from_numpy(np.array(bits)).view(torch.bfloat16).float()


@torch.no_grad()
def last_logits(folder, tokens, count):
    path = folder / "model.safetensors"
    with path.open("rb") as file:
        start = 8 + (size := int.from_bytes(file.read(8), "little"))
        header = json.loads(file.read(size))

    def mapped(name, shape=None):
        return _Mapped(
            path, start + header[name]["data_offsets"][0], shape or header[name]["shape"]
        )

    model = _skeleton(experts_implementation="eager")
    shape = model.get_parameter(f"{TABLE}ngram_embedding.weight").shape
    table = mapped(f"{TABLE}ngram_embedding.shard_0.weight", shape)
    _hashing(model).ngram_embedding.forward = table.__getitem__
    for name in [name for name, _ in model.named_parameters() if name in header]:
        owner, _, own = name.rpartition(".")
        module = model.get_submodule(owner)
        delattr(module, own)
        is_stack = owner.endswith(".experts")
        setattr(module, own, mapped(name) if is_stack else torch.nn.Parameter(mapped(name)[:]))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model(torch.tensor([tokens]), use_cache=False, logits_to_keep=count).logits[0].numpy()

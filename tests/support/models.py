"""Models for tests, written by transformers and the gguf package and never by Bellpull."""

import json
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from testing.blocks import encode

TINY = {
    "model_type": "llama",
    "vocab_size": 300,  # not whole tiles, and more than the tokenizer has
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
GRANITE_MOE = {
    "model_type": "granitemoe",
    "intermediate_size": 64,
    "num_local_experts": 10,
    "num_experts_per_tok": 3,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 0.7,
    "residual_multiplier": 0.22,
    "logits_scaling": 2.0,
    "rms_norm_eps": 0.002,  # large enough to matter
}
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"


@torch.no_grad()
def randomise(model):
    learnt = ("layer_scalar", "e_score_correction_bias")
    scalars = [named for named in model.named_buffers() if named[0].endswith(learnt)]
    for name, weight in (*model.named_parameters(), *scalars):
        if "A_log" in name:  # from states that last for hundreds of tokens to ones that do not last
            weight.copy_(torch.linspace(-5, 0, len(weight)))
        elif name.endswith(("bias", "sinks")):
            weight.normal_(0, 0.3 if name.endswith("bias") else 2)
        elif name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:
            weight.uniform_(0.1, 0.3)  # nothing else scales its attention down
        elif weight.ndim == 1:
            is_offset = not weight.any()  # the family adds 1 to it
            weight.uniform_(0.5, 1.5).sub_(int(is_offset))
        else:
            weight.normal_(
                0, weight[0].numel() ** -0.5 if weight.ndim == 4 else weight.shape[-1] ** -0.5
            )


def write_tiny(folder, dtype=torch.float32, max_shard_size="1GB", seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | changes))
    randomise(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def add_tokens(folder, names, special=True, template=None):
    """To a tiny model, which has rows for 41 more."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(list(names))
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return tokenizer


def write_shallow(source, folder, layers=4):
    model = AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=layers)
    model.save_pretrained(folder)
    for path in source.glob("*token*.json"):
        shutil.copyfile(path, folder / path.name)
    convert(folder, folder / "smol.gguf", "Q8_0")


def reference(folder, weights=None):
    """The model in transformers, in float32, with other weights if they are given."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    if weights:
        state = {name: torch.from_numpy(w.copy()) for name, w in weights.items()}
        assert not model.load_state_dict(state, strict=False).unexpected_keys
    return model


def reference_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def pair_order(name, rows, head_size):
    """GGUF puts the two rows that RoPE turns together side by side."""
    order = np.arange(rows)
    if "q_proj" in name or "k_proj" in name:
        order = order.reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
    return order


def read_weights(path, folder):
    """A GGUF file's weights, dequantised by the gguf package, under transformers' names."""
    config = AutoConfig.from_pretrained(folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weights = {}
    for name in load_file(folder / "model.safetensors"):
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        weights[name] = values[np.argsort(pair_order(name, len(values), config.head_dim))]
    return weights


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(folder, path, kinds, metadata=None, tensors=None, **writer_options):
    """Writes a folder as GGUF, and returns the path and the dequantised weights.

    `kinds` is a type's name, or several that the matrices take in turn.
    """
    config = AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = tokenizer.get_added_tokens_decoder()
    ids = range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokenizer.id_to_token(i) or f"[PAD{i}]" for i in ids])
    writer.add_token_types([3 if i in special else 1 for i in ids])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kinds = [kinds] if isinstance(kinds, str) else kinds
    random, dequantised = np.random.default_rng(0), {}
    for index, (name, weight) in enumerate(load_file(folder / "model.safetensors").items()):
        values = weight.float().numpy()
        kind = gguf.GGMLQuantizationType[kinds[index % len(kinds)] if values.ndim == 2 else "F32"]
        order = pair_order(name, len(values), config.head_dim)
        data = encode(values[order], kind.name, random)
        dequantised[name] = gguf.dequantize(data, kind)[np.argsort(order)]
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=kind)
    for name, values in (tensors or {}).items():
        writer.add_tensor(name, values)
    finish(writer)
    return path, dequantised

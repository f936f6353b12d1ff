"""Llama, and the models that share its architecture, such as SmolLM2."""

from typing import Any, Literal

import msgspec

from bellpull.engine.models.rope import frequencies, rope_of
from bellpull.engine.models.spec import (
    Attention,
    Layer,
    Matrices,
    Model,
    Positive,
    Size,
    TensorPicker,
    parse_config,
)
from bellpull.engine.weights.checkpoint import Checkpoint

# Each tensor's name in safetensors and in GGUF.
NAMES = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "final_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
    "attention_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
    "query": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
    "key": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
    "value": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
    "output": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
    "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
    "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
    "down": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
}
GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}


class Config(msgspec.Struct):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False


def _from_gguf(metadata: dict[str, Any]) -> dict[str, Any]:
    config = {ours: metadata.get(f"llama.{theirs}") for ours, theirs in GGUF_KEYS.items()}
    scaling = {key: metadata.get(f"llama.rope.scaling.{key}") for key in ("type", "factor")}
    return {**config, "rope_scaling": scaling}


def describe(checkpoint: Checkpoint) -> Model:
    is_gguf = checkpoint.format == "gguf"
    raw = _from_gguf(checkpoint.config) if is_gguf else checkpoint.config
    config = parse_config(checkpoint, raw, Config)
    tensors = TensorPicker(checkpoint)
    width, hidden, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_size = config.head_dim or width // heads

    def name(role: str, layer: int = 0) -> str:
        return NAMES[role][is_gguf].format(layer) + ".weight"

    rope = frequencies(rope_of(checkpoint, raw), head_size)
    if "rope_freqs.weight" in tensors:  # how GGUF stores Llama 3's scaling
        divisors = tensors.take("rope_freqs.weight", len(rope)).floats()
        rope = (rope / divisors).tolist()
    attention = Attention(heads, kv_heads, head_size, max(head_size, 1) ** -0.5, rope)
    shapes = {
        "query": (heads * head_size, width),
        "key": (kv_heads * head_size, width),
        "value": (kv_heads * head_size, width),
        "output": (width, heads * head_size),
        "gate": (hidden, width),
        "up": (hidden, width),
        "down": (width, hidden),
    }
    layers = [
        Layer(
            attention,
            tensors.take(name("attention_norm", n), width),
            tensors.take(name("mlp_norm", n), width),
            Matrices(
                **{role: tensors.take(name(role, n), *shape) for role, shape in shapes.items()}
            ),
        )
        for n in range(config.num_hidden_layers)
    ]
    embedding = tensors.take(name("embedding"), None, width)
    is_tied = name("head") not in tensors if is_gguf else config.tie_word_embeddings
    model = Model(
        context=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        embedding=embedding,
        layers=layers,
        final_norm=tensors.take(name("final_norm"), width),
        head=None if is_tied else tensors.take(name("head"), *embedding.shape),
        rope_pairs_adjacent=is_gguf,
    )
    tensors.finish(unneeded=("rotary_emb.inv_freq", "lm_head.weight"))
    return model

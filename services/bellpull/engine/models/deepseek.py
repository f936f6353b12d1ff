"""DeepSeek V3, and those that share its architecture: R1, Kimi K2 and GLM-4.7-Flash.

Its attention is latent (MLA): a position stores one short vector, which is every head's key and
value. The matrices that would expand it are applied to the queries and the results instead.
"""

from typing import Any

import msgspec
import numpy as np

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import rope, sigmoid_moe
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Heads, Linear, Value
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, Count, HeadSize

GGUF_KEYS = {
    **sigmoid_moe.GGUF_KEYS,
    **rope.GGUF_KEYS,
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "qk_head_dim": "attention.key_length_mla",
    "v_head_dim": "attention.value_length_mla",
    "value_length": "attention.value_length",
}
EXPANSION = ("self_attn.kv_b_proj", "attn_kv_b")
DEEPSEEK_V3_EXPERTS, KIMI_K2_EXPERTS = 256, 384
LATENT_EPSILON = 1e-6  # whatever the configuration gives the other norms


class Config(sigmoid_moe.Config, kw_only=True):
    q_lora_rank: Count = 0
    kv_lora_rank: HeadSize
    qk_rope_head_dim: HeadSize
    qk_nope_head_dim: HeadSize
    v_head_dim: HeadSize
    rope_interleave: bool = True


class _Stored(msgspec.Struct):
    """What a GGUF file has in place of some of those. Older ones lack `qk_head_dim`."""

    head_dim: HeadSize
    qk_rope_head_dim: HeadSize
    qk_head_dim: Count = 0
    n_routed_experts: Count = 0
    yarn_log_multiplier: float = 0.0


def _expansions(own: CheckpointReader, c: Config) -> tuple[list[Linear], list[Linear]]:
    """By head: from a query to a latent, and from a latent to a value."""
    count, latent = c.num_attention_heads, c.kv_lora_rank
    nope, size = c.qk_nope_head_dim, c.v_head_dim
    if own.is_gguf and not own.has(EXPANSION):
        keys = own.take(("", "attn_k_b"), count, latent, nope).cut(latent)
        values = own.take(("", "attn_v_b"), count, size, latent).cut(size)
    else:
        heads = own.take(EXPANSION, count * (nope + size), latent).cut(nope + size)
        keys = [head.rows(0, nope).transposed() for head in heads]
        values = [head.rows(nope, size) for head in heads]
    return [Linear(matrix) for matrix in keys], [Linear(matrix) for matrix in values]


def _attention(block: Block, own: CheckpointReader, x: Value, c: Config, heads: Heads) -> None:
    count, nope, turning = heads.queries, c.qk_nope_head_dim, c.qk_rope_head_dim

    def normed(x: Value, name: str) -> Value:
        weight = own.vector((f"self_attn.{name}_a_layernorm", f"attn_{name}_a_norm"), x.width)
        return block.rms_norm(x, weight, epsilon=LATENT_EPSILON)

    def joined(whole: Value, latent: Value, count: int) -> Value:
        """By head: the dimensions that rotate, which are the last of `whole`, and then `latent`."""
        rotating = np.arange(whole.width).reshape(count, -1)[:, -turning:]
        halves = (rotating[:, ::2], rotating[:, 1::2]) if c.rope_interleave else (rotating,)
        rest = whole.width + np.arange(latent.width).reshape(count, -1)
        return block.gather([whole, latent], np.hstack([*halves, rest]))

    rows, first = count * (nope + turning), ("self_attn.q_a_proj", "attn_q_a")
    queries, keys = block.matmul_each(
        x,
        own.linear(first if c.q_lora_rank else t.QUERY, c.q_lora_rank or rows, x.width),
        own.linear(("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"), heads.size, x.width),
    )
    if c.q_lora_rank:
        second = own.linear(("self_attn.q_b_proj", "attn_q_b"), rows, c.q_lora_rank)
        queries = block.matmul(normed(queries, "q"), second)
    to_latent, to_value = _expansions(own, c)
    absorbed = block.head_matmul(block.slice(queries, 0, nope, nope + turning), to_latent)
    latent = normed(block.slice(keys, 0, heads.latent, heads.size), "kv")
    out = block.attend(heads, joined(queries, absorbed, count), joined(keys, latent, 1))
    out = block.head_matmul(out, to_value)
    block.matmul(out, own.linear(t.OUTPUT, x.width, out.width), add_to=block.stream)


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, GGUF_KEYS)
    raw = reader.raw
    yarn: dict[str, Any] = {}
    if reader.is_gguf:
        stored = reader.parse(raw, _Stored)
        raw["qk_nope_head_dim"] = (stored.qk_head_dim or stored.head_dim) - stored.qk_rope_head_dim
        raw["v_head_dim"] = raw["v_head_dim"] or raw["value_length"]
        yarn = dict.fromkeys(("mscale", "mscale_all_dim"), 10 * stored.yarn_log_multiplier)
        # Files from before GGUF had these keys get the published values.
        if stored.n_routed_experts == DEEPSEEK_V3_EXPERTS and raw["n_group"] is None:
            raw |= {"n_group": 8, "topk_group": 4}
        if stored.n_routed_experts == KIMI_K2_EXPERTS:
            yarn["beta_fast"] = 1
    c = sigmoid_moe.read_config(reader, Config)
    r, width = rope.rope_config(reader, **yarn), c.hidden_size
    heads = Heads(
        *(c.num_attention_heads, 1, c.qk_rope_head_dim + c.kv_lora_rank),
        rope.make_rope(r, c.qk_rope_head_dim),
        scale=r.yarn_growth(r.mscale_all_dim) ** 2
        / (c.qk_nope_head_dim + c.qk_rope_head_dim) ** 0.5,
        latent=c.kv_lora_rank,
    )

    def layer(block: Block, own: CheckpointReader) -> None:
        x = block.rms_norm(block.stream, own.vector(t.ATTENTION_NORM, width))
        _attention(block, own, x, c, heads)
        sigmoid_moe.mlp(block, own, block.rms_norm(block.stream, own.vector(t.MLP_NORM, width)), c)

    return t.decoder(reader, c, layer)

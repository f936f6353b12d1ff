"""Qwen3.5 and its MoE: gated DeltaNet, with gated attention in every few layers."""

from dataclasses import replace

import msgspec
import numpy as np

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import read_experts, read_router
from bellpull.engine.models.program import (
    SIGMOID,
    SILU,
    Block,
    GatedDeltaNet,
    Heads,
    Linear,
    ModelGraph,
    MoE,
    Value,
)
from bellpull.engine.models.reader import CheckpointReader, Count, Size

GGUF_KEYS = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_value_dim": "ssm.inner_size",
    "full_attention_interval": "full_attention_interval",
    "recurrent_layers": "attention.recurrent_layers",
    "draft_layers": "nextn_predict_layers",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
SHARED = [(f"mlp.shared_expert.{p}_proj", f"ffn_{p}_shexp") for p in ("gate", "up", "down")]
SHARED_GATE = ("mlp.shared_expert_gate", "ffn_gate_inp_shexp")


class Config(t.Config, kw_only=True):
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_value_dim: Count = 0
    full_attention_interval: Size = 4
    recurrent_layers: tuple[bool, ...] = ()
    draft_layers: Count = 0  # at the end of a GGUF file's blocks
    shared_expert_intermediate_size: Count = 0


def _delta_net(block: Block, own: CheckpointReader, x: Value, shape: GatedDeltaNet) -> None:
    def name(in_folder: str, in_gguf: str) -> tuple[str, str]:
        return f"linear_attn.{in_folder}", in_gguf

    heads, values = shape.value_heads, shape.value_heads * shape.value_size
    channels, gates, a, b = block.matmul_each(
        x,
        own.linear(name("in_proj_qkv", "attn_qkv"), shape.channels, x.width),
        own.linear(name("in_proj_z", "attn_gate"), values, x.width),
        own.linear(name("in_proj_a", "ssm_alpha"), heads, x.width)._replace(is_precise=True),
        own.linear(name("in_proj_b", "ssm_beta"), heads, x.width)._replace(is_precise=True),
    )
    taps = (shape.taps,) if own.is_gguf else (1, shape.taps)
    convolution = own.vector(name("conv1d", "ssm_conv1d"), shape.channels, *taps)
    decay = own.vector(name("A_log", "ssm_a"), heads, suffix="")
    weights = (
        convolution.then(lambda w: w.reshape(-1, shape.taps).T),
        decay if own.is_gguf else decay.then(lambda logarithms: -np.exp(logarithms)),
        own.vector(name("dt_bias", "ssm_dt.bias"), heads, suffix=""),
    )
    out = block.gated_delta_net(shape, (channels, a, b), weights)
    block.rms_norm(out, own.vector(name("norm", "ssm_norm"), shape.value_size), in_place=True)
    output = own.linear(name("out_proj", "ssm_out"), x.width, values)
    block.matmul(block.activate(gates, SILU, out), output, add_to=block.stream)


def _gated_attention(block: Block, own: CheckpointReader, x: Value, heads: Heads) -> None:
    size, rows = heads.size, heads.queries * heads.size
    weights = t.read_projections(own, x.width, 2 * rows, heads.keys * size)
    both, keys, values = block.matmul_each(x, *weights)
    queries, gates = (block.slice(both, first, size, 2 * size) for first in (0, size))
    block.rms_norm(queries, t.offset_norm(own, t.QUERY_NORM, size), in_place=True)
    block.rms_norm(keys, t.offset_norm(own, t.KEY_NORM, size), in_place=True)
    out = block.activate(gates, SIGMOID, block.attend(heads, queries, keys, values))
    block.matmul(out, own.linear(t.OUTPUT, x.width, rows), add_to=block.stream)


def _experts(block: Block, own: CheckpointReader, x: Value, c: Config) -> None:
    gate = own.take(SHARED_GATE, *((x.width,) if own.rank(SHARED_GATE) == 1 else (1, x.width)))
    logits, share = block.matmul_each(
        x,
        read_router(own, "mlp.gate", c.num_experts, x.width),
        Linear(replace(gate, shape=(1, x.width)), is_precise=True),
    )
    shared = block.mlp(x, t.read_mlp(own, x.width, c.shared_expert_intermediate_size, SHARED))
    block.add(block.activate(share, SIGMOID, shared), block.stream)
    experts = read_experts(own, c.num_experts, x.width, c.moe_intermediate_size)
    block.moe(x, logits, MoE(experts, c.num_experts_per_tok), add_to=block.stream)


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, GGUF_KEYS)
    c = reader.parse(reader.raw, Config)
    if c.draft_layers >= c.num_hidden_layers:
        raise reader.unusable("it has only the layers that predict drafts; use the main file")
    for number in range(c.num_hidden_layers - c.draft_layers, c.num_hidden_layers):
        reader.layer(number).skip()
    reader.skip(("mtp.", "mtp."))
    c = msgspec.structs.replace(c, num_hidden_layers=c.num_hidden_layers - c.draft_layers)
    heads, width = t.read_heads(reader, c, partial_rotary_factor=0.25), c.hidden_size
    shape = GatedDeltaNet(
        *(c.linear_num_key_heads, c.linear_num_value_heads, c.linear_key_head_dim),
        c.linear_value_dim // c.linear_num_value_heads or c.linear_value_head_dim,
        c.linear_conv_kernel_dim,
        cycles_keys=reader.is_gguf,
    )

    def layer(block: Block, own: CheckpointReader) -> None:
        x = block.rms_norm(block.stream, t.offset_norm(own, t.ATTENTION_NORM, width))
        listed = c.recurrent_layers[block.layer :]
        if listed[0] if listed else not c.is_full(block.layer, c.full_attention_interval):
            _delta_net(block, own, x, shape)
        else:
            _gated_attention(block, own, x, heads)
        x = block.rms_norm(block.stream, t.offset_norm(own, t.POST_ATTENTION_NORM, width))
        if c.num_experts:
            _experts(block, own, x, c)
        else:
            block.mlp(x, t.read_mlp(own, width, c.intermediate_size), add_to=block.stream)

    return t.decoder(reader, c, layer, final_norm=t.offset_norm(reader, t.FINAL_NORM, width))

"""What Qwen3-Next, Qwen3.5 and Qwen3.8 share: gated DeltaNet, gated attention and their MoE."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import Tensor
from bellpull.engine.models import rope
from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import read_experts, read_router
from bellpull.engine.models.graph import DraftLayer, ModelGraph
from bellpull.engine.models.parts import (
    SIGMOID,
    SILU,
    GatedDeltaNet,
    Heads,
    Linear,
    MoE,
    Value,
    Vector,
)
from bellpull.engine.models.program import Block, Program
from bellpull.engine.models.reader import CheckpointReader, Count, Size

GGUF_KEYS = {
    **t.DRAFT_KEYS,
    **rope.GGUF_KEYS,
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_value_dim": "ssm.inner_size",
    "full_attention_interval": "full_attention_interval",
    "recurrent_layers": "attention.recurrent_layers",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
SHARED = [(f"mlp.shared_expert.{p}_proj", f"ffn_{p}_shexp") for p in ("gate", "up", "down")]
SHARED_GATE = ("mlp.shared_expert_gate", "ffn_gate_inp_shexp")
DRAFT_EMBEDDING_NORM = ("pre_fc_norm_embedding", "nextn.enorm")
DRAFT_HIDDEN_NORM = ("pre_fc_norm_hidden", "nextn.hnorm")
DRAFT_INPUT = ("fc", "nextn.eh_proj")
DRAFT_FINAL_NORM = ("norm", "nextn.shared_head_norm")
# Gives a DeltaNet's channels, its output gates, a and b.
Project = Callable[[Block, CheckpointReader, Value, GatedDeltaNet], Sequence[Value]]


class Config(t.Config, kw_only=True):
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_value_dim: Count = 0
    full_attention_interval: Size = 4
    recurrent_layers: tuple[bool, ...] = ()
    norm_topk_prob: bool = True
    shared_expert_intermediate_size: Count = 0

    def is_recurrent(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:
            return False  # the draft layer
        listed = self.recurrent_layers[layer:]
        return listed[0] if listed else not self.is_full(layer, self.full_attention_interval)

    def delta_net(self, cycles_keys: bool) -> GatedDeltaNet:
        return GatedDeltaNet(
            *(self.linear_num_key_heads, self.linear_num_value_heads, self.linear_key_head_dim),
            self.linear_value_dim // self.linear_num_value_heads or self.linear_value_head_dim,
            *(self.linear_conv_kernel_dim, cycles_keys),
        )


def read_heads(reader: CheckpointReader, c: Config) -> Heads:
    return t.read_heads(reader, c, partial_rotary_factor=0.25, mrope_section=[11, 11, 10])


def linear_attention(in_folder: str, in_gguf: str) -> tuple[str, str]:
    return f"linear_attn.{in_folder}", in_gguf


def project_apart(
    block: Block, own: CheckpointReader, x: Value, shape: GatedDeltaNet
) -> list[Value]:
    name, heads = linear_attention, shape.value_heads
    return block.matmul_each(
        x,
        own.linear(name("in_proj_qkv", "attn_qkv"), shape.channels, x.width),
        own.linear(name("in_proj_z", "attn_gate"), heads * shape.value_size, x.width),
        own.linear(name("in_proj_a", "ssm_alpha"), heads, x.width)._replace(is_precise=True),
        own.linear(name("in_proj_b", "ssm_beta"), heads, x.width)._replace(is_precise=True),
    )


def delta_net(
    block: Block,
    own: CheckpointReader,
    x: Value,
    shape: GatedDeltaNet,
    project: Project = project_apart,
    gating: _core.Gating = SILU,
    add_to: Value | None = None,
) -> Value:
    name, heads = linear_attention, shape.value_heads
    channels, gates, a, b = project(block, own, x, shape)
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
    output = own.linear(name("out_proj", "ssm_out"), x.width, out.width)
    return block.matmul(block.activate(gates, gating, out), output, add_to)


def gated_attention(
    block: Block,
    own: CheckpointReader,
    x: Value,
    heads: Heads,
    index: tuple[Value, Value, Vector] | None = None,
    add_to: Value | None = None,
) -> Value:
    size, rows = heads.size, heads.queries * heads.size
    weights = t.read_projections(own, x.width, 2 * rows, heads.keys * size)
    both, keys, values = block.matmul_each(x, *weights)
    queries, gates = (block.slice(both, first, size, 2 * size) for first in (0, size))
    block.rms_norm(queries, t.offset_norm(own, t.QUERY_NORM, size), in_place=True)
    block.rms_norm(keys, t.offset_norm(own, t.KEY_NORM, size), in_place=True)
    out = block.activate(gates, SIGMOID, block.attend(heads, queries, keys, values, index=index))
    return block.matmul(out, own.linear(t.OUTPUT, x.width, rows), add_to)


def mlp(
    block: Block, own: CheckpointReader, x: Value, c: Config, add_to: Value | None = None
) -> Value:
    if not own.has(SHARED_GATE):
        return block.mlp(x, t.read_mlp(own, x.width, c.intermediate_size), add_to=add_to)
    gate = own.take(SHARED_GATE, *((x.width,) if own.rank(SHARED_GATE) == 1 else (1, x.width)))
    logits, share = block.matmul_each(
        x,
        read_router(own, "mlp.gate", c.num_experts, x.width),
        Linear(replace(gate, shape=(1, x.width)), is_precise=True),
    )
    shared = block.mlp(x, t.read_mlp(own, x.width, c.shared_expert_intermediate_size, SHARED))
    shared = block.activate(share, SIGMOID, shared)
    experts = read_experts(own, c.num_experts, x.width, c.moe_intermediate_size)
    moe = MoE(experts, c.num_experts_per_tok, c.norm_topk_prob)
    return block.moe(x, logits, moe, add_to=block.add(shared, add_to) if add_to else shared)


def draft_tensors(
    reader: CheckpointReader, c: Config
) -> tuple[CheckpointReader, CheckpointReader] | None:
    """Those around a model's draft layer and those in it, if it has one."""
    around = reader.layer(c.num_hidden_layers)
    if not reader.is_gguf:
        found = (reader.at(prefix) for prefix in ("mtp.", "model.mtp."))
        around = next((view for view in found if view.has(DRAFT_HIDDEN_NORM)), around)
    if not around.has(DRAFT_HIDDEN_NORM):
        return None
    return around, around if reader.is_gguf else around.layer(0)


def next_embedding(block: Block, around: CheckpointReader, table: Tensor) -> Value:
    width = table.shape[1]
    embedded = block.embed(table, 1, block.new(width))
    return block.rms_norm(embedded, t.offset_norm(around, DRAFT_EMBEDDING_NORM, width))


def decoder(
    reader: CheckpointReader,
    c: Config,
    shape: GatedDeltaNet,
    project: Project,
    takes_images: bool = False,
) -> ModelGraph:
    """With one residual stream."""
    heads, width = read_heads(reader, c), c.hidden_size
    norm = partial(t.offset_norm, size=width)

    def layer(block: Block, own: CheckpointReader) -> None:
        stream = block.stream
        x = block.rms_norm(stream, norm(own, t.ATTENTION_NORM))
        if c.is_recurrent(block.layer):
            delta_net(block, own, x, shape, project, add_to=stream)
        else:
            gated_attention(block, own, x, heads, add_to=stream)
        mlp(block, own, block.rms_norm(stream, norm(own, t.POST_ATTENTION_NORM)), c, stream)

    def drafter(program: Program, table: Tensor, head: Linear) -> DraftLayer | None:
        if not (tensors := draft_tensors(reader, c)):
            return None
        around, own = tensors
        entry, block, exit_ = (Block(program, c.num_hidden_layers) for _ in range(3))
        entry.rms_norm(entry.stream, norm(reader, t.FINAL_NORM), in_place=True)
        hidden = block.rms_norm(block.stream, norm(around, DRAFT_HIDDEN_NORM))
        joined = block.join(next_embedding(block, around, table), hidden)
        block.join(
            block.matmul(joined, around.linear(DRAFT_INPUT, width, 2 * width)), out=block.stream
        )
        layer(block, own)
        exit_.rms_norm(exit_.stream, norm(around, DRAFT_FINAL_NORM), in_place=True)
        return DraftLayer(entry, block, exit_, exit_.matmul(exit_.stream, head))

    return t.decoder(
        reader,
        c,
        layer,
        final_norm=norm(reader, t.FINAL_NORM),
        takes_images=takes_images,
        drafter=drafter,
    )

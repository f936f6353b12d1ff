"""Qwen3-Next: Qwen3.5's layers, with the DeltaNet's matrices joined, key head by key head."""

import numpy as np

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import qwen_hybrid as hybrid
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import GatedDeltaNet, Value
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader

JOINED = hybrid.linear_attention("in_proj_qkvz", "ssm_in")
B_AND_A = hybrid.linear_attention("in_proj_ba", "ssm_ba")
APART = (("", "attn_qkv"), ("", "attn_gate"))  # as newer GGUF files have them


def _project(block: Block, own: CheckpointReader, x: Value, shape: GatedDeltaNet) -> list[Value]:
    values, group = shape.value_heads * shape.value_size, shape.value_heads // shape.key_heads
    b_and_a = own.linear(B_AND_A, 2 * shape.value_heads, x.width)._replace(is_precise=True)
    if own.has(JOINED) or not own.is_gguf:
        weights = own.linear(JOINED, shape.channels + values, x.width)
        joined, both = block.matmul_each(x, weights, b_and_a)
        ends = np.cumsum([shape.key_size, shape.key_size, group * shape.value_size])
        *qkv, z = np.split(np.arange(joined.width).reshape(shape.key_heads, -1), ends, axis=1)
        channels, gates = (block.gather([joined], part) for part in (np.concatenate(qkv, None), z))
    else:
        apart = own.linear(APART[0], shape.channels, x.width), own.linear(APART[1], values, x.width)
        channels, gates, both = block.matmul_each(x, *apart, b_and_a)
    return [channels, gates, *(block.slice(both, first, group, 2 * group) for first in (group, 0))]


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, hybrid.GGUF_KEYS)
    c = t.main_layers(reader, reader.parse(reader.raw, hybrid.Config))
    if c.linear_num_value_heads % c.linear_num_key_heads:
        raise reader.unusable("its value heads cannot be shared out among its key heads")
    return hybrid.decoder(reader, c, c.delta_net(cycles_keys=False), _project)

"""Phi-3 and Phi-4: Llama with joined matrices, and LongRoPE.

The matrices stay whole, and their results are cut, because adapters are made for the whole.
"""

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import SILU
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader

GATE_AND_UP = ("mlp.gate_up_proj", "ffn_up")


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint)
    c = reader.parse(reader.raw, t.Config)
    original = reader.raw.get("original_max_position_embeddings") or c.max_position_embeddings
    heads = t.read_heads(reader, c, original_max_position_embeddings=original)
    if c.sliding_window < c.max_position_embeddings:  # some give one that no context can reach
        heads = heads._replace(sliding_window=c.sliding_window)
    width, hidden = c.hidden_size, c.intermediate_size
    queries, keys = heads.queries * heads.size, heads.keys * heads.size

    def layer(block: Block, own: CheckpointReader) -> None:
        stream = block.stream
        x = block.rms_norm(stream, own.vector(t.ATTENTION_NORM, width))
        x = block.matmul(x, own.linear(t.JOINED, queries + 2 * keys, width))
        parts = ((0, queries), (queries, keys), (queries + keys, keys))
        x = block.attend(heads, *(block.slice(x, first, size, x.width) for first, size in parts))
        block.matmul(x, own.linear(t.OUTPUT, width, queries), add_to=stream)
        x = block.rms_norm(stream, own.vector(t.MLP_NORM, width))
        x = block.matmul(x, own.linear(GATE_AND_UP, 2 * hidden, width))
        gate, up = (block.slice(x, first, hidden, x.width) for first in (0, hidden))
        block.matmul(block.activate(gate, SILU, up), own.linear(t.MLP[2], width, hidden), stream)

    return t.decoder(reader, c, layer)

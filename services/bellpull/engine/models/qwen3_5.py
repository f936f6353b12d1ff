"""Qwen3.5 and its MoE: gated DeltaNet, with gated attention in every few layers."""

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import qwen_hybrid as hybrid
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.reader import CheckpointReader


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, hybrid.GGUF_KEYS)
    c = t.main_layers(reader, reader.parse(reader.raw, hybrid.Config))
    # llama.cpp's converter puts the value heads in another order.
    shape = c.delta_net(cycles_keys=reader.is_gguf)
    return hybrid.decoder(reader, c, shape, hybrid.project_apart, takes_images=True)

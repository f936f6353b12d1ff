"""Qwen3-VL and its MoE: Qwen3 with multimodal RoPE, whose first layers each get more of an image
added to their output (DeepStack)."""

from typing import Annotated

import msgspec
import numpy as np

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import qwen, rope
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, HeadSize

GGUF_KEYS = {**rope.GGUF_KEYS, "deepstack_layers": "n_deepstack_layers"}
MOST_DEEPSTACK_LAYERS = 16


class Config(qwen.Config, kw_only=True):
    head_dim: HeadSize = 128
    norm_topk_prob: bool = True
    deepstack_layers: Annotated[int, msgspec.Meta(ge=0, le=MOST_DEEPSTACK_LAYERS)] = 0


class DeepStack(msgspec.Struct):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


def _read_images(entry: Block) -> None:
    """An image's row has its embedding, and then what each of the first layers adds. A token of
    text adds zeros."""
    registers, width = entry.program.carried, entry.stream.width
    columns = np.arange(len(registers) * width)
    rows = entry.gather([entry.stream], np.where(columns < width, columns, -1))
    entry.input_embeddings(rows)
    for register, own in zip(registers, columns.reshape(-1, width), strict=True):
        entry.gather([rows], own, register)


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, GGUF_KEYS)
    if tower := reader.section(reader.raw, "vision_config"):
        reader.raw["deepstack_layers"] = len(
            reader.parse(tower, DeepStack).deepstack_visual_indexes
        )
    if "tie_word_embeddings" in checkpoint.config:  # transformers ignores the text model's own
        reader.raw["tie_word_embeddings"] = checkpoint.config["tie_word_embeddings"]
    c = reader.parse(reader.raw, Config)
    heads = t.read_heads(reader, c, rope_theta=5e5, mrope_section=[24, 20, 20])
    plain = qwen.layers(c, heads)

    def layer(block: Block, own: CheckpointReader) -> None:
        plain(block, own)
        if block.layer < c.deepstack_layers:
            block.add(block.program.carried[1 + block.layer], block.stream)

    carried = [c.hidden_size] * c.deepstack_layers
    return t.decoder(reader, c, layer, also_carried=carried, after_embedding=_read_images)

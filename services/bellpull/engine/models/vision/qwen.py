"""The tower of Qwen3-VL, Qwen3.5 and Qwen3.8. It takes an image whole, in its own shape."""

import math
from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np

from bellpull.engine.loading.weights.checkpoint import Checkpoint, Tensor
from bellpull.engine.models.parts import GELU, GELU_ERF, Floats, Linear, Name, Value
from bellpull.engine.models.reader import Count, LayerCount, Positive, Size
from bellpull.engine.models.vision import files
from bellpull.engine.models.vision.files import TowerReader, weight_and_bias
from bellpull.engine.models.vision.steps import TowerBlock, TowerProgram, axial_rope
from bellpull.engine.models.vision.tower import COLOURS, Positions, TokenLimits, VisionTower
from bellpull_schemas.cards import BICUBIC, Vision

GGUF_KEYS = {
    "depth": "vision.block_count",
    "num_heads": "vision.attention.head_count",
    "spatial_merge_size": "vision.spatial_merge_size",
    "is_deepstack": "vision.is_deepstack_layers",
    "min_pixels": "vision.image_min_pixels",
    "max_pixels": "vision.image_max_pixels",
}
PATCHES = ("patch_embed.proj", "patch_embd")
JOINED = ("attn.qkv", "attn_qkv")
FRAMES = 2  # the patch embedding is for videos, and takes an image as so many equal frames
EPSILON = 1e-6
START, PAD, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"


class RopeConfig(msgspec.Struct):
    rope_theta: Positive = 10000.0


class Config(msgspec.Struct):
    depth: LayerCount = 27
    hidden_size: files.Width = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    patch_size: files.PatchEdge = 16
    spatial_merge_size: files.MergedEdge = 2
    deepstack_visual_indexes: Annotated[list[Count], msgspec.Meta(max_length=16)] = []
    is_deepstack: list[bool] = []  # by layer
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: RopeConfig = msgspec.field(default_factory=RopeConfig)


class Area(msgspec.Struct):
    """In pixels, despite the names. An mmproj file does not store them."""

    shortest_edge: Count = 1 << 16
    longest_edge: Size = 1 << 24


class Preprocessing(files.Preprocessing):
    size: Area = msgspec.field(default_factory=Area)
    min_pixels: Count | None = None
    max_pixels: Size | None = None


def _interpolated(table: Floats, count: int) -> Floats:
    """Along the first axis, linearly, with the ends kept."""
    places = np.linspace(0, len(table) - 1, count, dtype=np.float32)
    below = places.astype(int)
    above, share = np.minimum(below + 1, len(table) - 1), (places % 1)[:, None, None]
    return np.asarray(table[below] * (1 - share) + table[above] * share)


def _read_positions(tensor: Tensor) -> Positions:
    side = math.isqrt(tensor.shape[0])
    table = tensor.floats().reshape(side, side, -1)

    def positions(height: int, width: int) -> Floats:
        # The longer side comes last, so that nothing is larger than the table or the result.
        if height > width:
            return _interpolated(_interpolated(table.swapaxes(0, 1), width).swapaxes(0, 1), height)
        return _interpolated(_interpolated(table, height).swapaxes(0, 1), width).swapaxes(0, 1)

    return positions


def _embed(entry: TowerBlock, own: TowerReader, c: Config) -> None:
    width, edge = c.hidden_size, c.patch_size
    rows, columns = entry.read_patches(edge), entry.pixel_columns(edge)
    if own.is_gguf:
        suffixes = (".weight", ".weight.1")
        filters = [own.take(PATCHES, width, COLOURS, edge, edge, suffix=s) for s in suffixes]
    else:
        filters = [own.take(PATCHES, width, COLOURS, FRAMES, edge, edge)]
        columns = np.stack([columns] * FRAMES, axis=1)
    entry.embed_patches(rows, columns, filters, own.vector(PATCHES, width, suffix=".bias"))


def _layer(block: TowerBlock, own: TowerReader, c: Config) -> None:
    stream, width, size = block.stream, c.hidden_size, c.hidden_size // c.num_heads
    x = block.layer_norm(stream, *weight_and_bias(own, ("norm1", "ln1"), width))
    joined, bias = own.take(JOINED, 3 * width, width), own.vector(JOINED, 3 * width, suffix=".bias")

    def third(index: int) -> Linear:
        return Linear(joined.cut(width)[index], bias.then(lambda b: b.reshape(3, -1)[index]))

    padded = [block.pad_heads(part, size) for part in block.matmul_each(x, *map(third, range(3)))]
    x = block.attend_to_all(padded, size, axial_rope(size, c.rope_parameters.rope_theta, (1, 2)))
    block.matmul(x, own.linear(("attn.proj", "attn_out"), width, width), stream)
    x = block.layer_norm(stream, *weight_and_bias(own, ("norm2", "ln2"), width))
    x = block.matmul(x, own.linear(("mlp.linear_fc1", "ffn_up"), c.intermediate_size, width))
    down = own.linear(("mlp.linear_fc2", "ffn_down"), width, x.width)
    block.matmul(block.activate(x, GELU), down, stream)


def _project(block: TowerBlock, own: TowerReader, x: Value, up: Name, down: Name) -> Value:
    x = block.activate(block.matmul(x, own.linear(up, x.width, x.width)), GELU_ERF)
    return block.matmul(x, own.linear(down, own.take(down, None, x.width).shape[0], x.width))


def describe(checkpoint: Checkpoint, limits: TokenLimits) -> VisionTower:
    reader = TowerReader(checkpoint, GGUF_KEYS)
    own = reader.part("visual.", "v.", has="pos_embed.weight")
    c, p = reader.config(Config), reader.preprocessing(Preprocessing)
    width, merged = c.hidden_size, c.spatial_merge_size**2
    table = own.take(("pos_embed", "position_embd"), None, width)
    if width % (4 * c.num_heads) or math.isqrt(table.shape[0]) ** 2 != table.shape[0]:
        raise reader.unusable("its heads or its position embeddings do not suit two axes")
    mergers = reader if reader.is_gguf else own
    final = (("merger.linear_fc1", "mm.0"), ("merger.linear_fc2", "mm.2"))
    out_width = mergers.take(final[1], None, merged * width).shape[0]
    # DeepStack: these layers' outputs are merged too, and go to the text model's first layers.
    tapped = [layer for layer, is_tapped in enumerate(c.is_deepstack) if is_tapped]
    if own.has(("deepstack_merger_list.0.norm", "")):
        tapped = c.deepstack_visual_indexes

    program = TowerProgram.of([width, *[out_width] * len(tapped)], EPSILON)
    entry, exit_, taps = TowerBlock(program), TowerBlock(program), program.carried[1:]
    _embed(entry, own, c)
    if taps:
        tokens = entry.merge_rows(entry.stream, merged)
        for tap in taps:
            entry.zeros(tokens, out_width, tap)
            program.patches_in_row[tap.register] = merged
    layers = [TowerBlock(program, number) for number in range(c.depth)]
    for block in layers:
        number = block.layer
        _layer(block, own.under((f"blocks.{number}.", f"blk.{number}.")), c)
        if number in tapped:
            index = tapped.index(number)
            merger = own.under((f"deepstack_merger_list.{index}.", f"deepstack.{number}."))
            x = block.merge_rows(block.stream, merged)
            block.layer_norm(x, *weight_and_bias(merger, ("norm", "norm"), x.width), in_place=True)
            x = _project(block, merger, x, ("linear_fc1", "fc1"), ("linear_fc2", "fc2"))
            block.join(x, out=taps[index])
    x = exit_.layer_norm(exit_.stream, *weight_and_bias(own, ("merger.norm", "post_ln"), width))
    x = _project(exit_, mergers, exit_.merge_rows(x, merged), *final)
    output = exit_.join(x, *taps) if taps else x
    own.finish()

    edge = c.patch_size * c.spatial_merge_size
    most = limits.most_or(max(1, (p.max_pixels or p.size.longest_edge) // edge**2))
    least = limits.least or -(-(p.min_pixels or p.size.shortest_edge) // edge**2)
    vision = Vision(
        *("bounded", edge, most, START + PAD + END, PAD),
        opening=START,
        closing=END,
        least_tokens=max(1, min(least, most)),
        resample=p.resample_or(BICUBIC),
    )
    encoder = program.graph([entry, *layers, exit_], output, most * merged)
    return VisionTower(
        encoder, vision, c.patch_size, p.normalisation, partial(_read_positions, table)
    )

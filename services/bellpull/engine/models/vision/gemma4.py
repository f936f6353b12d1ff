"""Gemma 4's tower, and the few steps that gemma4_unified has in its place."""

from functools import partial
from typing import Literal

import msgspec
import numpy as np

from bellpull.engine.loading.weights.checkpoint import Checkpoint, Tensor
from bellpull.engine.models import transformer as t
from bellpull.engine.models.parts import GELU, Linear, Name, Value, ones
from bellpull.engine.models.reader import LayerCount, Positive, Size
from bellpull.engine.models.vision import files
from bellpull.engine.models.vision.files import TowerReader, weight_and_bias
from bellpull.engine.models.vision.steps import HEAD_UNIT, TowerBlock, TowerProgram, axial_rope
from bellpull.engine.models.vision.tower import (
    COLOURS,
    Normalisation,
    Positions,
    TokenLimits,
    VisionTower,
)
from bellpull_schemas.cards import BICUBIC, Vision

GGUF_KEYS = {
    "rms_norm_eps": "vision.attention.layer_norm_epsilon",
    "pooling_kernel_size": "vision.projector.scale_factor",
}
MOST_TOKENS = 1120  # that it was trained on
PROJECTION = ("embedding_projection", "input_projection")
OUTPUT = ("self_attn.o_proj", "attn_out")
LAYER_NORM_EPSILON = 1e-5


class RopeConfig(msgspec.Struct):
    rope_theta: Positive = 100.0


class Patches(msgspec.Struct):
    patch_size: files.PatchEdge = 16
    pooling_kernel_size: files.MergedEdge = 3
    rms_norm_eps: Positive = 1e-6

    @property
    def token_edge(self) -> int:
        return self.patch_size * self.pooling_kernel_size


class Config(Patches):
    hidden_size: files.Width = 768
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 16
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: RopeConfig = msgspec.field(default_factory=RopeConfig)


class Preprocessing(files.Preprocessing):
    max_soft_tokens: Size = 280
    do_normalize: bool = False


def _vision(c: Patches, p: Preprocessing, limits: TokenLimits, side_tokens: int) -> Vision:
    """The position embeddings are enough for a side of `side_tokens`."""
    most = min(limits.most or p.max_soft_tokens, MOST_TOKENS, max(side_tokens, 1))
    return Vision(
        *("filled", c.token_edge, most, "<|image|>"),
        placeholder="<pad>",  # whose per-layer embeddings an image's rows must get
        opening="<|image>",
        closing="<image|>",
        resample=p.resample_or(BICUBIC),
    )


def _read_positions(across: Tensor, down: Tensor, count: int) -> Positions:
    by_column, by_row = (axis.rows(0, count).floats().reshape(count, -1) for axis in (across, down))
    return lambda height, width: by_row[:height, None] + by_column[None, :width]


def _clipped(block: TowerBlock, own: TowerReader, x: Value, name: Name, rows: int | None) -> Value:
    """A matmul. The smaller models bound its inputs and its outputs."""

    def bounded(x: Value, side: str) -> Value:
        if not own.has(name, f".{side}_min"):
            return x
        shape = (1,) if own.is_gguf else ()
        bounds = (own.vector(name, *shape, suffix=f".{side}_{end}") for end in ("min", "max"))
        return block.clamp(x, *bounds)

    weights = Linear(own.take((f"{name[0]}.linear", name[1]), rows, x.width))
    return bounded(block.matmul(bounded(x, "input"), weights), "output")


def _attention(block: TowerBlock, own: TowerReader, x: Value, c: Config) -> Value:
    size = own.take(t.QUERY_NORM, None).shape[0]
    if size % 4:
        raise own.unusable("its heads do not suit two axes")
    # Each half of a head turns with one axis, and the core pairs a column with one a half away.
    order = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel()
    padded = []
    for name, norm in ((t.QUERY, t.QUERY_NORM), (t.KEY, t.KEY_NORM), (t.VALUE, None)):
        heads = _clipped(block, own, x, name, None)
        if heads.width % size:
            raise own.unusable("its heads are not whole")
        weight = own.vector(norm, size).then(lambda w: w[order]) if norm else ones(size)
        heads = block.pad_heads(heads, size, order if norm else None)
        padded.append(block.norm_padded_heads(heads, weight, size))
    rope = axial_rope(size, c.rope_parameters.rope_theta, (2, 1))
    return _clipped(block, own, block.attend_to_all(padded, size, rope, 1.0), OUTPUT, x.width)


def _layer(block: TowerBlock, own: TowerReader, c: Config) -> None:
    def norm(x: Value, name: Name, add_to: Value | None = None) -> Value:
        return block.rms_norm(x, own.vector(name, x.width), add_to=add_to)

    stream = block.stream
    x = _attention(block, own, norm(stream, ("input_layernorm", "ln1")), c)
    norm(x, ("post_attention_layernorm", "attn_post_norm"), stream)
    x = norm(stream, ("pre_feedforward_layernorm", "ln2"))
    gate, up = (_clipped(block, own, x, name, c.intermediate_size) for name in t.MLP[:2])
    x = _clipped(block, own, block.activate(gate, GELU, up), t.MLP[2], stream.width)
    norm(x, ("post_feedforward_layernorm", "ffn_post_norm"), stream)


def _pool(exit_: TowerBlock, own: TowerReader, patches: int) -> Value:
    """The mean of each token's patches, standardised if the model does that, and normalised."""
    width = exit_.stream.width
    x = exit_.mean_of_streams(exit_.merge_rows(exit_.stream, patches), patches)
    exit_.scale(x, width**0.5)
    if not own.has(("std_bias", "std_bias"), ""):
        return exit_.rms_norm(x, ones(width))
    bias, scale = (own.vector((n, n), width, suffix="") for n in ("std_bias", "std_scale"))
    # A LayerNorm of zeros is its bias. An RMSNorm multiplies by its weights, and by a factor for
    # the row, which the second norm takes out again if no epsilon disturbs it.
    exit_.add(exit_.layer_norm(exit_.zeros(x, width), ones(width), bias.then(np.negative)), x)
    return exit_.rms_norm(exit_.rms_norm(x, scale), ones(width), epsilon=1e-30)


def _project(exit_: TowerBlock, reader: TowerReader, x: Value) -> Value:
    prefixes = "embed_vision. embed_vision.multimodal_embedder."
    own = reader.part(prefixes, "mm.", f"{PROJECTION[0]}.weight")
    return exit_.matmul(x, Linear(own.take(PROJECTION, None, x.width)))


def _embed_patches(entry: TowerBlock, own: TowerReader, edge: int) -> None:
    name, width = ("patch_embedder.input_proj", "patch_embd"), entry.stream.width
    rows, columns = entry.read_patches(edge), entry.pixel_columns(edge)
    if own.is_gguf:
        entry.embed_patches(rows, columns, [own.take(name, width, COLOURS, edge, edge)], None)
    else:  # a folder has the colours last
        filters = own.take(name, width, columns.size)
        entry.embed_patches(rows, columns.transpose(1, 2, 0), [filters], None)


def describe(checkpoint: Checkpoint, limits: TokenLimits) -> VisionTower:
    reader = TowerReader(checkpoint, GGUF_KEYS)
    name = ("patch_embedder.position_embedding_table", "position_embd.weight")
    own = reader.part("vision_tower.", "v.", name[0])
    c, p = reader.config(Config), reader.preprocessing(Preprocessing)
    table, merged_edge = own.take(name, 2, None, c.hidden_size, suffix=""), c.pooling_kernel_size
    vision = _vision(c, p, limits, table.shape[1] // merged_edge)
    program = TowerProgram.of([c.hidden_size], c.rms_norm_eps)
    entry, exit_ = TowerBlock(program), TowerBlock(program)
    _embed_patches(entry, own, c.patch_size)
    layers = [TowerBlock(program, number) for number in range(c.num_hidden_layers)]
    for block in layers:
        _layer(block, own.under((f"encoder.layers.{block.layer}.", f"blk.{block.layer}.")), c)
    output = _project(exit_, reader, _pool(exit_, own, merged_edge**2))
    own.finish()
    encoder = program.graph([entry, *layers, exit_], output, vision.most_tokens * merged_edge**2)
    # The model itself takes what its processor gives from 0..1 to -1..1.
    mean, deviation = map(np.array, p.normalisation)
    centred = Normalisation((mean + deviation / 2).tolist(), (deviation / 2).tolist())
    across, down = table.cut(table.shape[1])
    positions = partial(_read_positions, across, down, vision.most_tokens * merged_edge)
    return VisionTower(encoder, vision, c.patch_size, centred, positions)


def describe_unified(checkpoint: Checkpoint, limits: TokenLimits) -> VisionTower:
    """A token is one large patch, which is projected and attends to nothing."""
    reader = TowerReader(checkpoint, GGUF_KEYS)
    name, dense = ("pos_embedding", "position_embd.weight"), ("patch_dense", "patch_embd")
    own = reader.part("vision_embedder. embed_vision.", "v.", name[0])
    c, p = reader.config(Patches), reader.preprocessing(Preprocessing)
    inputs = COLOURS * c.token_edge**2
    width = own.take(dense, None, inputs).shape[0]
    if inputs % HEAD_UNIT or width % HEAD_UNIT:
        raise reader.unusable(f"its widths are not multiples of {HEAD_UNIT}")
    if own.is_gguf:
        table = own.take(name, 2, None, width, suffix="")
        across, down = table.cut(table.shape[1])
    else:
        across, down = map(own.take(name, None, 2, width, suffix="").every_other, (0, 1))
    vision = _vision(c, p, limits, across.row_count)

    program = TowerProgram.of([width, inputs], LAYER_NORM_EPSILON)
    entry, block, exit_ = TowerBlock(program), TowerBlock(program, 0), TowerBlock(program)
    rows, columns = entry.read_patches(c.token_edge), entry.pixel_columns(c.token_edge)
    columns = columns if own.is_gguf else columns.transpose(1, 2, 0)
    x = entry.gather([rows], columns, program.carried[1])
    x = block.layer_norm(x, *weight_and_bias(own, ("patch_ln1", "patch_norm.1"), inputs))
    x = block.matmul(x, own.linear(dense, width, inputs))
    x = block.layer_norm(x, *weight_and_bias(own, ("patch_ln2", "patch_norm.2"), width))
    block.add(x, block.stream)
    x = exit_.layer_norm(exit_.stream, *weight_and_bias(own, ("pos_norm", "patch_norm.3"), width))
    output = _project(exit_, reader, exit_.rms_norm(x, ones(width), epsilon=c.rms_norm_eps))
    own.finish()
    encoder = program.graph([entry, block, exit_], output, vision.most_tokens)
    positions = partial(_read_positions, across, down, vision.most_tokens)
    return VisionTower(encoder, vision, c.token_edge, p.normalisation, positions)

"""SigLIP, which takes square tiles of one size. It is the tower of Gemma 3 and of SmolVLM."""

from functools import partial
from typing import Annotated, Literal, NamedTuple

import msgspec

from bellpull.engine.loading.weights.checkpoint import Checkpoint, Tensor
from bellpull.engine.models import transformer as t
from bellpull.engine.models.parts import GELU, Linear, Value
from bellpull.engine.models.reader import LayerCount, Positive, Size
from bellpull.engine.models.vision import files
from bellpull.engine.models.vision.files import TowerReader, weight_and_bias
from bellpull.engine.models.vision.steps import TowerBlock, TowerProgram
from bellpull.engine.models.vision.tower import COLOURS, Positions, TokenLimits, VisionTower
from bellpull_schemas.cards import BILINEAR, Vision

GGUF_KEYS = {
    "scale_factor": "vision.projector.scale_factor",
    "longest_edge": "vision.preproc_image_size",
}
PATCHES = ("embeddings.patch_embedding", "patch_embd")
POSITIONS = ("embeddings.position_embedding", "position_embd")
Edge = Annotated[int, msgspec.Meta(gt=0, le=4096)]


class Config(msgspec.Struct):
    hidden_size: files.Width = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 16
    image_size: Edge = 224
    patch_size: files.PatchEdge = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Merging(msgspec.Struct):
    """These are beside the text model's settings."""

    scale_factor: files.MergedEdge | None = None
    mm_tokens_per_image: Size = 256


class Longest(msgspec.Struct):
    longest_edge: Edge | None = None


class Tiling(files.Preprocessing):
    size: Longest = msgspec.field(default_factory=Longest)
    longest_edge: Edge | None = None


def _layer(block: TowerBlock, own: TowerReader, c: Config) -> None:
    stream, width, size = block.stream, c.hidden_size, c.hidden_size // c.num_attention_heads
    x = block.layer_norm(stream, *weight_and_bias(own, ("layer_norm1", "ln1"), width))
    projected = block.matmul_each(x, *t.read_projections(own, width, width, width))
    x = block.attend_to_all([block.pad_heads(part, size) for part in projected], size)
    block.matmul(x, own.linear(("self_attn.out_proj", "attn_out"), width, width), stream)
    x = block.layer_norm(stream, *weight_and_bias(own, ("layer_norm2", "ln2"), width))
    up, down = ("mlp.fc1", "ffn_up"), ("mlp.fc2", "ffn_down")
    if own.is_gguf and own.take(up, None, None).shape[1] != width:
        up, down = down, up  # as llama.cpp's converter once named them
    x = block.activate(block.matmul(x, own.linear(up, c.intermediate_size, width)), GELU)
    block.matmul(x, own.linear(down, width, x.width), stream)


def _read_positions(tensor: Tensor) -> Positions:
    table = tensor.floats()
    return lambda height, width: table.reshape(height, width, -1)


class _Trunk(NamedTuple):
    """All of a tower but the steps that project its output."""

    c: Config
    program: TowerProgram
    blocks: list[TowerBlock]
    merged: Value  # a row for each token
    positions: Tensor

    def tower(self, output: Value, vision: Vision, p: files.Preprocessing) -> VisionTower:
        encoder = self.program.graph(self.blocks, output, self.positions.shape[0])
        positions = partial(_read_positions, self.positions)
        return VisionTower(encoder, vision, self.c.patch_size, p.normalisation, positions)


def _trunk(own: TowerReader, c: Config, merged_edge: int) -> _Trunk:
    width, edge = c.hidden_size, c.patch_size
    if not merged_edge or c.image_size % (edge * merged_edge) or width % c.num_attention_heads:
        raise own.unusable("its tiles are not whole squares of patches, or its heads not whole")
    positions = own.take(POSITIONS, (c.image_size // edge) ** 2, width)
    program = TowerProgram.of([width], c.layer_norm_eps)
    entry, exit_ = TowerBlock(program), TowerBlock(program)
    entry.embed_patches(
        *(entry.read_patches(edge), entry.pixel_columns(edge)),
        [own.take(PATCHES, width, COLOURS, edge, edge)],
        own.vector(PATCHES, width, suffix=".bias"),
    )
    layers = [TowerBlock(program, number) for number in range(c.num_hidden_layers)]
    for block in layers:
        _layer(block, own.under((f"encoder.layers.{block.layer}.", f"blk.{block.layer}.")), c)
    x = exit_.layer_norm(exit_.stream, *weight_and_bias(own, ("post_layernorm", "post_ln"), width))
    own.skip(("head.", "head."))  # SigLIP's own pooling, which some folders keep
    own.finish()
    merged = exit_.merge_rows(x, merged_edge**2)
    return _Trunk(c, program, [entry, *layers, exit_], merged, positions)


def describe_smolvlm(checkpoint: Checkpoint, _: TokenLimits) -> VisionTower:
    """The patches of a token are put side by side, and projected."""
    reader = TowerReader(checkpoint, GGUF_KEYS)
    c, p = reader.config(Config), reader.preprocessing(Tiling)
    merged_edge = reader.parse(reader.raw, Merging).scale_factor or 2
    trunk = _trunk(reader.part("vision_model.", "v.", f"{PATCHES[0]}.weight"), c, merged_edge)
    name = ("model.connector.modality_projection.proj", "mm.model.fc")
    weights = Linear(reader.take(name, None, trunk.merged.width))
    edge = c.patch_size * merged_edge
    vision = Vision(
        *("tiles", edge, (c.image_size // edge) ** 2, "<image>", "<image>"),
        longest_edge=p.size.longest_edge or p.longest_edge or c.image_size,
    )
    return trunk.tower(trunk.blocks[-1].matmul(trunk.merged, weights), vision, p)


def describe_gemma3(checkpoint: Checkpoint, _: TokenLimits) -> VisionTower:
    """The patches of a token are averaged, normalised and projected."""
    reader = TowerReader(checkpoint, GGUF_KEYS)
    c, p = reader.config(Config), reader.preprocessing(files.Preprocessing)
    merging, width = reader.parse(reader.raw, Merging), c.hidden_size
    merged_edge = c.image_size // c.patch_size // round(merging.mm_tokens_per_image**0.5)
    if reader.is_gguf:
        merged_edge = merging.scale_factor or 4
    own = reader.part("vision_tower.vision_model. vision_tower.", "v.", f"{PATCHES[0]}.weight")
    trunk = _trunk(own, c, merged_edge)
    exit_, name = trunk.blocks[-1], ("mm_input_projection_weight", "input_projection.weight")
    own = reader.part("multi_modal_projector.", "mm.", name[0])
    x = exit_.mean_of_streams(trunk.merged, merged_edge**2)
    x = exit_.rms_norm(x, t.offset_norm(own, ("mm_soft_emb_norm", "soft_emb_norm"), width))
    output = exit_.matmul(x, Linear(own.take(name, width, None, suffix="").transposed()))
    edge = c.patch_size * merged_edge
    vision = Vision(
        *("square", edge, (c.image_size // edge) ** 2, "<start_of_image>"),
        # Some of its files have no row for <image_soft_token>, and the token's own is never used.
        placeholder="<pad>",
        opening="\n\n<start_of_image>",
        closing="<end_of_image>\n\n",
        resample=p.resample_or(BILINEAR),
    )
    return trunk.tower(output, vision, p)

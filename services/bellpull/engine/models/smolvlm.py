"""SmolVLM and Idefics3: Llama, behind a SigLIP encoder whose patches are merged in squares."""

import json
from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import llama
from bellpull.engine.models import transformer as t
from bellpull.engine.models.program import (
    GELU,
    Block,
    Heads,
    Linear,
    ModelGraph,
    Program,
    Rope,
    Value,
    VisionTower,
)
from bellpull.engine.models.reader import CheckpointReader, Count, LayerCount, Positive, Size

COLOURS = 3
_FOR_EACH_COLOUR = msgspec.Meta(min_length=COLOURS, max_length=COLOURS)


class EncoderConfig(msgspec.Struct):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Config(t.Config, kw_only=True):
    num_attention_heads: Size = 32
    vision_config: EncoderConfig
    image_token_id: Count
    scale_factor: Size = 2


class Edge(msgspec.Struct):
    longest_edge: Annotated[int, msgspec.Meta(gt=0, le=4096)]


class Preprocessing(msgspec.Struct):
    size: Edge
    image_mean: Annotated[list[float], _FOR_EACH_COLOUR]
    image_std: Annotated[list[Positive], _FOR_EACH_COLOUR]


def _norm(block: Block, own: CheckpointReader, name: str) -> Value:
    weight, bias = (
        own.vector((name, ""), block.stream.width, suffix=s) for s in (".weight", ".bias")
    )
    return block.layer_norm(block.stream, weight, bias)


def _layer(block: Block, own: CheckpointReader, v: EncoderConfig) -> None:
    width, hidden, count = v.hidden_size, v.intermediate_size, v.num_attention_heads
    heads = Heads(count, count, max(1, width // count), Rope([]), causal=False)
    x = _norm(block, own, "layer_norm1")
    projected = block.matmul_each(x, *t.read_projections(own, width, width, width))
    # Nothing reads a layer's keys after it, so all layers share the first one's KV cache.
    x = block.attend(heads, *projected, cache=next(iter(block.program.caches), None))
    block.matmul(x, own.linear(("self_attn.out_proj", ""), width, width), add_to=block.stream)
    x = block.matmul(_norm(block, own, "layer_norm2"), own.linear(("mlp.fc1", ""), hidden, width))
    down = own.linear(("mlp.fc2", ""), width, hidden)
    block.matmul(block.activate(x, GELU), down, add_to=block.stream)


def _encoder(reader: CheckpointReader, c: Config) -> ModelGraph:
    """The encoder's tokens are the patches' positions, and its input embeddings their pixels."""
    v, own = c.vision_config, reader.at("model.vision_model.")
    width, edge, merged = v.hidden_size, v.patch_size, c.scale_factor**2
    if v.image_size % (edge * c.scale_factor):
        raise reader.unusable("its tiles are not whole squares of patches")
    patches, inputs = (v.image_size // edge) ** 2, COLOURS * edge * edge
    program = Program.carrying([width], v.layer_norm_eps)
    entry, exit_ = Block(program), Block(program)
    entry.embed(own.take(("embeddings.position_embedding", ""), patches, width), 1, entry.stream)
    name = ("embeddings.patch_embedding", "")
    filters = replace(own.take(name, width, COLOURS, edge, edge), shape=(width, inputs))
    weights = Linear(filters, own.vector(name, width, suffix=".bias"))
    entry.matmul(entry.input_embeddings(entry.new(inputs)), weights, add_to=entry.stream)
    layers = [Block(program, number) for number in range(v.num_hidden_layers)]
    for block in layers:
        _layer(block, reader.at("model.vision_model.encoder.").layer(block.layer), v)
    x = exit_.merge_rows(_norm(exit_, own, "post_layernorm"), merged)
    name = ("model.connector.modality_projection.proj", "")
    out = exit_.matmul(x, reader.at("").linear(name, c.hidden_size, x.width))
    own.finish()
    return ModelGraph(program, entry, layers, exit_, out, patches, is_encoder=True)


def _preprocessing(reader: CheckpointReader) -> Preprocessing:
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (path := reader.path / name).exists():
            try:
                found = reader.section({name: json.loads(path.read_bytes())}, name)
            except ValueError as error:
                raise reader.unusable(f"{name} is not JSON: {error}") from None
            return reader.parse(reader.section(found, "image_processor") or found, Preprocessing)
    raise reader.unusable("preprocessor_config.json is missing; download the whole model folder")


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint)
    if reader.pooling:
        raise reader.unusable("a model that takes images cannot embed; leave --pooling out")
    c, p = reader.parse(reader.raw, Config), _preprocessing(reader)
    vision = VisionTower(
        encoder=_encoder(reader, c),
        tile_edge=c.vision_config.image_size,
        patch_edge=c.vision_config.patch_size,
        merged_edge=c.scale_factor,
        longest_edge=p.size.longest_edge,
        token=c.image_token_id,
        mean=p.image_mean,
        deviation=p.image_std,
    )
    layer = llama.layers(c, t.read_heads(reader, c))
    model = t.decoder(reader, c, layer, takes_images=True)
    return replace(model, vision=vision)

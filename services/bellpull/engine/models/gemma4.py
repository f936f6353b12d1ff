"""Gemma 4: as Gemma 3, but its layers differ in their heads, and the last ones may read the keys
and values of earlier ones. Some sizes have an embedding for each layer, and one has experts."""

from functools import partial
from typing import Literal

import msgspec

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import GGUF_ROUTER, read_experts, read_router
from bellpull.engine.models.gemma3 import MLP_NORM, POST_MLP_NORM
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import GELU, Heads, MoE, Value, ones
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, Count, HeadSize, Size
from bellpull.engine.models.rope import make_rope, read_rope, rope_config

GGUF_KEYS = {
    "head_dim": "attention.key_length_swa",
    "global_head_dim": "attention.key_length",
    "rope_local_base_freq": "rope.freq_base_swa",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "sliding_layers": "attention.sliding_window_pattern",
    "top_k_experts": "expert_used_count",
    # These may differ by layer, so they are read from the tensors' shapes.
    "intermediate_size": "",
    "num_key_value_heads": "",
}
LAYER_SCALE = ("layer_scalar", "layer_output_scale.weight")
# GGUF has no key for it, but in these two models an image's rows see only those before them.
WIDTHS_OF_E2B_AND_E4B = (1536, 2560)


class Overrides(msgspec.Struct):
    head_dim: HeadSize | None = None


class Config(t.Config, kw_only=True):
    head_dim: HeadSize = 256
    global_head_dim: HeadSize = 512
    per_layer_config: dict[str, Overrides] = msgspec.field(default_factory=dict)
    tie_word_embeddings: bool = True
    sliding_window: Size = 512
    sliding_layers: tuple[bool, ...] = ()
    num_kv_shared_layers: Count = 0
    hidden_size_per_layer_input: Count = 0
    top_k_experts: Count = 0
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal["vision"] | None = None


def _attention(
    block: Block, own: CheckpointReader, x: Value, heads: Heads, first_shared: int
) -> Value:
    size, rows = heads.size, heads.queries * heads.size
    query_norm = own.vector(t.QUERY_NORM, size)
    if block.layer >= first_shared:
        for name in (t.KEY, t.VALUE, t.KEY_NORM):
            own.skip(name)
        lenders = [
            cache
            for cache in block.program.caches
            if cache.heads.sliding_window == heads.sliding_window
        ]
        if not lenders:
            raise own.unusable("a layer has no earlier one to take its keys and values from")
        queries = block.matmul(x, own.linear(t.QUERY, rows, x.width))
        out = block.attend(
            heads, block.rms_norm(queries, query_norm, in_place=True), cache=lenders[-1]
        )
    else:
        if own.has(t.JOINED):
            key_rows = (own.take(t.JOINED, None, x.width).shape[0] - rows) // 2
        else:
            key_rows = own.take(t.KEY, None, x.width).shape[0]
        if own.has(t.VALUE) or own.has(t.JOINED):
            weights = t.read_projections(own, x.width, rows, key_rows)
        else:  # the keys are the values too
            weights = [own.linear(t.QUERY, rows, x.width), own.linear(t.KEY, key_rows, x.width)]
        queries, keys, *others = block.matmul_each(x, *weights)
        values = block.rms_norm(others[0] if others else keys, ones(size))
        block.rms_norm(queries, query_norm, in_place=True)
        block.rms_norm(keys, own.vector(t.KEY_NORM, size), in_place=True)
        out = block.attend(heads._replace(keys=key_rows // size), queries, keys, values)
    return block.matmul(out, own.linear(t.OUTPUT, x.width, rows))


def _with_experts(block: Block, own: CheckpointReader, dense: Value, c: Config) -> Value:
    def norm(x: Value, side: str, number: int) -> Value:
        name = (f"{side}_feedforward_layernorm_{number}", f"{side}_ffw_norm_{number}")
        return block.rms_norm(x, own.vector(name, width))

    width, count = c.hidden_size, c.num_experts
    weights = own.vector(("router", GGUF_ROUTER), width, suffix=".scale")
    routed = block.rms_norm(block.stream, weights.then(lambda w: w * width**-0.5))
    logits = block.matmul(routed, read_router(own, "router.proj", count, width))
    stacks = ("experts.gate_up_proj", "experts.down_proj")
    # Taken before the experts, or the reader would also make it the factor of their matrices.
    scales = own.vector(("router.per_expert_scale", "ffn_down_exps.scale"), count, suffix="")
    experts = read_experts(own, count, width, c.moe_intermediate_size, stacks)
    moe = MoE(experts, c.top_k_experts, scales=scales, gating=GELU)
    mixed = block.moe(norm(block.stream, "pre", 2), logits, moe)
    return block.add(norm(mixed, "post", 2), norm(dense, "post", 1))


def _embed_for_layers(reader: CheckpointReader, size: int, entry: Block) -> None:
    """Every layer's extra input: (a table's row + a projection of the embedding) / sqrt(2)."""
    all_, width = entry.program.carried[1], entry.stream.width
    table = reader.take(("embed_tokens_per_layer", "per_layer_token_embd"), None, all_.width)
    entry.embed(table, (size / 2) ** 0.5, all_)
    name = ("per_layer_model_projection", "per_layer_model_proj")
    projected = entry.matmul(entry.stream, reader.linear(name, all_.width, width))
    entry.scale(projected, ones(1).then(lambda one: one * width**-0.5))
    weights = reader.vector(("per_layer_projection_norm", "per_layer_proj_norm"), size)
    entry.rms_norm(projected, weights.then(lambda w: w * 0.5**0.5), add_to=all_)


def _add_layer_input(block: Block, own: CheckpointReader, size: int) -> None:
    stream, all_ = block.stream, block.program.carried[1]
    gates = block.matmul(
        stream, own.linear(("per_layer_input_gate", "inp_gate"), size, stream.width)
    )
    x = block.activate(gates, GELU, block.slice(all_, block.layer * size, size, all_.width))
    x = block.matmul(x, own.linear(("per_layer_projection", "proj"), stream.width, size))
    block.rms_norm(
        x, own.vector(("post_per_layer_input_norm", "post_norm"), stream.width), add_to=stream
    )


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, GGUF_KEYS)
    if checkpoint.architecture.startswith("gemma4_unified"):
        reader.raw.setdefault("sliding_window", 1024)
        reader.raw.setdefault("use_bidirectional_attention", "vision")
    c = reader.parse(reader.raw, Config)
    width, count, per_layer = c.hidden_size, c.num_hidden_layers, c.hidden_size_per_layer_input
    size = next((o.head_dim for o in c.per_layer_config.values() if o.head_dim), c.global_head_dim)
    full = Heads(c.num_attention_heads, 0, size, read_rope(reader, size), scale=1.0)
    local_rope = make_rope(rope_config(reader, "sliding_attention"), c.head_dim)
    sliding = full._replace(size=c.head_dim, rope=local_rope, sliding_window=c.sliding_window)
    if c.use_bidirectional_attention or (reader.is_gguf and width not in WIDTHS_OF_E2B_AND_E4B):
        sliding = sliding._replace(sees_whole_grids=True)

    def layer(block: Block, own: CheckpointReader) -> None:
        stream, listed = block.stream, c.sliding_layers[block.layer :]
        slides = listed[0] if listed else not c.is_full(block.layer, 6) and block.layer < count - 1
        x = block.rms_norm(stream, own.vector(t.ATTENTION_NORM, width))
        x = _attention(block, own, x, sliding if slides else full, count - c.num_kv_shared_layers)
        block.rms_norm(x, own.vector(t.POST_ATTENTION_NORM, width), add_to=stream)
        x = block.rms_norm(stream, own.vector(MLP_NORM, width))
        x = block.mlp(x, t.read_mlp(own, width, own.take(t.MLP[0], None, width).shape[0]), GELU)
        if own.has(("router.proj", GGUF_ROUTER)):
            x = _with_experts(block, own, x, c)
        block.rms_norm(x, own.vector(POST_MLP_NORM, width), add_to=stream)
        if per_layer:
            _add_layer_input(block, own, per_layer)
        if own.has(LAYER_SCALE, ""):
            block.scale(stream, own.vector(LAYER_SCALE, 1, suffix=""))

    return t.decoder(
        *(reader, c, layer),
        embedding_scale=width**0.5,
        takes_images=True,
        also_carried=[count * per_layer] if per_layer else [],
        after_embedding=partial(_embed_for_layers, reader, per_layer) if per_layer else None,
    )

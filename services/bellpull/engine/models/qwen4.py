"""Qwen3.8-Flash-Next: Qwen3.5's layers between hyper-connections, with n-gram embeddings, and an
indexer that makes its attention sparse."""

from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from bellpull.engine.loading.weights.checkpoint import Checkpoint, Tensor
from bellpull.engine.models import hyper_connections as hc
from bellpull.engine.models import ngrams
from bellpull.engine.models import qwen_hybrid as hybrid
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import DraftLayer, ModelGraph
from bellpull.engine.models.parts import SIGMOID, SILU, Heads, Index, Linear, Value
from bellpull.engine.models.program import Block, Program
from bellpull.engine.models.reader import CheckpointReader, Count, Size

GGUF_KEYS = {
    **hybrid.GGUF_KEYS,
    **ngrams.GGUF_KEYS,
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "compress_ratios": "attention.compress_ratios",
}


class Config(hybrid.Config, kw_only=True):
    hc_count: Annotated[int, msgspec.Meta(ge=2, le=32)] = 4
    hc_lowrank: Size = 320
    indexer_n_heads: Size
    indexer_head_dim: Size
    indexer_budget: Size
    indexer_compress_ratio: Size = 4
    compress_ratios: tuple[Count, ...] = ()  # by layer, in GGUF
    output_gate_type: Literal["silu", "sigmoid"] = "silu"


def _sparse_attention(block: Block, own: CheckpointReader, x: Value, heads: Heads) -> Value:
    count, size, *_ = heads.indexer
    if own.is_gguf:
        rows = (("q", count * size), ("k", size))
        weights = [own.linear(("", f"indexer.{n}_proj"), each, x.width) for n, each in rows]
    else:
        both = own.take(("self_attn.indexer.index_qk_proj", ""), (count + 1) * size, x.width)
        weights = [Linear(both.rows(0, count * size)), Linear(both.rows(count * size, size))]
    queries, keys = block.matmul_each(x, *(w._replace(is_precise=True) for w in weights))
    query_norm, key_norm = (
        t.offset_norm(own, (f"self_attn.indexer.{n}_layernorm", f"indexer.{n}_norm"), size)
        for n in "qk"
    )
    block.rms_norm(queries, query_norm, in_place=True)
    return hybrid.gated_attention(block, own, x, heads, (queries, keys, key_norm))


def _draft_input(block: Block, around: CheckpointReader, table: Tensor) -> None:
    """Each stream goes through one matrix, and the next token's embedding through another."""
    width, stream = table.shape[1], block.stream
    embedded = hybrid.next_embedding(block, around, table)
    normed = block.rms_norm(stream, t.offset_norm(around, hybrid.DRAFT_HIDDEN_NORM, stream.width))
    streams = [block.slice(normed, at, width, stream.width) for at in range(0, stream.width, width)]
    if around.is_gguf:  # it has the two side by side
        both = around.linear(hybrid.DRAFT_INPUT, width, 2 * width)
        streams = [block.matmul(block.join(embedded, x), both) for x in streams]
    else:
        token, hidden = (
            around.linear((n, ""), width, width) for n in ("fc_embedding", "fc_hidden")
        )
        embedded = block.matmul(embedded, token)
        streams = [block.add(embedded, block.matmul(x, hidden)) for x in streams]
    block.join(*streams, out=stream)


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, GGUF_KEYS)
    c = t.main_layers(reader, reader.parse(reader.raw, Config))
    ple = reader.parse(reader.raw, ngrams.Config)
    streams = hc.Streams(c.hc_count, c.hidden_size, c.hc_lowrank)
    group = max(c.compress_ratios, default=0) or c.indexer_compress_ratio
    index = Index(c.indexer_n_heads, c.indexer_head_dim, group, c.indexer_budget // group)
    heads, shape = hybrid.read_heads(reader, c)._replace(indexer=index), c.delta_net(reader.is_gguf)
    # GGUF has no key for it, and the published model's is the sigmoid.
    gating = SIGMOID if reader.is_gguf or c.output_gate_type == "sigmoid" else SILU

    def layer(block: Block, own: CheckpointReader) -> None:
        def mix(x: Value) -> Value:
            if c.is_recurrent(block.layer):
                return hybrid.delta_net(block, own, x, shape, gating=gating)
            return _sparse_attention(block, own, x, heads)

        if ple.has(block.layer):
            ngrams.add_to_streams(block, own, ple, streams)
        streams.add(block, own, hc.ATTENTION, mix)
        streams.add(block, own, hc.MLP, lambda x: hybrid.mlp(block, own, x, c))

    def drafter(program: Program, table: Tensor, head: Linear) -> DraftLayer | None:
        if not (tensors := hybrid.draft_tensors(reader, c)):
            return None
        around, own = tensors
        entry, block, exit_ = (Block(program, c.num_hidden_layers) for _ in range(3))
        _draft_input(block, around, table)
        layer(block, own)
        (mixed,) = streams.read(exit_, around, hc.DRAFT_FINAL, exit_.stream)
        return DraftLayer(entry, block, exit_, exit_.matmul(mixed, head))

    model = t.decoder(
        *(reader, c, layer),
        final_norm=lambda exit_, x: streams.read(exit_, reader, hc.FINAL, x)[0],
        takes_images=True,
        streams=c.hc_count,
        drafter=drafter,
    )
    return replace(model, settings=f"{model.settings}{ple}")

"""BERT, RoBERTa and XLM-RoBERTa: encoders that embed a text, or score a pair of texts."""

from typing import Literal

import msgspec

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import Checkpoint, PoolingSettings
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import GELU, GELU_ERF, TANH, Heads, Name, Rope, Value
from bellpull.engine.models.program import Block, Program
from bellpull.engine.models.reader import CheckpointReader, Count, LayerCount, Positive, Size
from bellpull.errors import SetupError

WORDS = ("embeddings.word_embeddings", "token_embd")
POSITIONS = ("embeddings.position_embeddings", "position_embd")
SEGMENTS = ("embeddings.token_type_embeddings", "token_types")
PROJECTIONS = [(f"attention.self.{name}", f"attn_{name[0]}") for name in ("query", "key", "value")]
POOLER = ("pooler.dense", "cls")
ROBERTA_HEAD = ("classifier.dense", "cls"), ("classifier.out_proj", "cls.output")
# What a checkpoint keeps for pre-training, or of older versions of transformers.
UNUSED = ("pooler.", "cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")


class Config(msgspec.Struct):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    max_position_embeddings: Size
    layer_norm_eps: Positive = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    pad_token_id: Count = 1


def _normalise(block: Block, own: CheckpointReader, name: Name) -> None:
    suffixes = (".gamma", ".beta") if own.has(name, ".gamma") else (".weight", ".bias")
    weight, bias = (own.vector(name, block.stream.width, suffix=suffix) for suffix in suffixes)
    block.layer_norm(block.stream, weight, bias, in_place=True)


def _layer(block: Block, own: CheckpointReader, c: Config) -> None:
    stream, width, count = block.stream, c.hidden_size, c.num_attention_heads
    heads = Heads(count, count, max(1, width // count), Rope([]), causal=False)
    projected = block.matmul_each(stream, *(own.linear(n, width, width) for n in PROJECTIONS))
    # Nothing reads a layer's keys after it, so all layers share the first one's KV cache.
    x = block.attend(heads, *projected, cache=next(iter(block.program.caches), None))
    block.matmul(x, own.linear(("attention.output.dense", "attn_output"), width, width), stream)
    _normalise(block, own, ("attention.output.LayerNorm", "attn_output_norm"))
    x = block.matmul(
        stream, own.linear(("intermediate.dense", "ffn_up"), c.intermediate_size, width)
    )
    block.activate(x, GELU_ERF if c.hidden_act == "gelu" else GELU)
    block.matmul(x, own.linear(("output.dense", "ffn_down"), width, x.width), stream)
    _normalise(block, own, ("output.LayerNorm", "layer_output_norm"))


def _score(exit_: Block, root: CheckpointReader, own: CheckpointReader) -> Value:
    (dense, out), width, holder = ROBERTA_HEAD, exit_.stream.width, root
    if not root.is_gguf and not root.has(dense):
        dense, out, holder = POOLER, ("classifier", ""), own
    if root.is_gguf and root.has(out) and not root.has(dense):
        raise SetupError(
            f"{root.path} lacks the pooler of its classifier, which llama.cpp's converter leaves "
            "out of BERT rerankers, so its scores would be wrong; use the model's folder or hub id"
        )
    if not root.has(out):
        raise SetupError(f"{root.path} has no classifier, so it cannot rerank; leave --pooling out")
    if (labels := root.take(out, *[None] * root.rank(out)).elements // width) != 1:
        raise root.unusable(f"it has {labels} labels, and a reranker has one")
    first, second = holder.linear(dense, width, width), root.row(out, width)
    x = exit_.matmul(exit_.pool(exit_.stream, "cls"), first._replace(is_precise=True, name=None))
    return exit_.matmul(exit_.activate(x, TANH), second)


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, {"layer_norm_eps": "attention.layer_norm_epsilon"})
    c, root = reader.parse(reader.raw, Config), reader.at("")
    if c.is_decoder:
        raise reader.unusable("`is_decoder` is true, and only encoders of this family are read")
    prefix = next((p for p in ("bert.", "roberta.") if reader.at(p).has(WORDS)), "")
    own, width = reader.at(prefix), c.hidden_size
    program = Program.carrying([width], c.layer_norm_eps)
    entry, exit_ = Block(program), Block(program)
    positions = own.take(POSITIONS, c.max_position_embeddings, width)
    if checkpoint.architecture != "bert":  # RoBERTa counts from after its padding token
        positions = positions.rows(c.pad_token_id + 1, positions.shape[0] - c.pad_token_id - 1)
    entry.embed(own.take(WORDS, None, width), 1, entry.stream)
    segments = own.take(SEGMENTS, *[None] * (own.rank(SEGMENTS) - 1), width)
    segments = segments.rows(0, segments.row_count)  # GGUF may hold a single row as a vector
    for table, by in ((segments, _core.EmbedBy.SEGMENT), (positions, _core.EmbedBy.POSITION)):
        entry.add(entry.embed(table, 1, entry.new(width), by), entry.stream)
    _normalise(entry, own, ("embeddings.LayerNorm", "token_embd_norm"))
    layers = [Block(program, number) for number in range(c.num_hidden_layers)]
    for block in layers:
        start = "blk" if reader.is_gguf else f"{prefix}encoder.layer"
        _layer(block, reader.at(f"{start}.{block.layer}."), c)
    pooling = reader.pooling or PoolingSettings("mean")  # as in sentence-transformers
    if pooling.mode == "rank":
        output = _score(exit_, root, own)
    else:
        output = exit_.pool(exit_.stream, pooling.mode)
    for start in (*UNUSED, "classifier."):
        own.skip((start, start))
        root.skip((start, start))
    root.finish()
    return ModelGraph(
        *(program, entry, layers, exit_, output, positions.shape[0]),
        is_encoder=True,
        settings=repr(c),
        pooling=pooling,
        most_positions=positions.shape[0],
    )

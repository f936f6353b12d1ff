"""Qwen3.8's per-layer embeddings (PLE): rows of a huge table, found by the last few tokens."""

from itertools import count, takewhile
from typing import Annotated

import msgspec
import numpy as np

from bellpull.engine.loading.weights.checkpoint import Tensor
from bellpull.engine.models.hyper_connections import Streams
from bellpull.engine.models.parts import SIGMOID, Hashing, NGrams
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, Count, Size

GGUF_KEYS = {
    "ple_layers": "ple.layers",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "eos_token_id": "ple.eos_token_id",
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
TABLE = "ple.ple_embedding."
HASHING = ("layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes")
Whole = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]


class Config(msgspec.Struct):
    ple_layer_ids: list[Size] = []  # from 1
    ple_layers: list[Count] = []  # from 0
    ngram_size: Annotated[int, msgspec.Meta(ge=2, le=8)] = 3
    heads_per_ngram: Annotated[int, msgspec.Meta(gt=0, le=256)] = 8
    ple_conv_kernel_size: Size = 4
    eos_token_id: Count | Annotated[list[Count], msgspec.Meta(min_length=1)] | None = None
    # A folder has these three as tensors.
    layer_multipliers: list[Whole] = []
    ngram_heads_offsets: list[Whole] = []
    ngram_heads_vocab_sizes: list[Whole] = []

    def has(self, layer: int) -> bool:
        return layer in self.ple_layers or layer + 1 in self.ple_layer_ids


def _shards(own: CheckpointReader) -> list[Tensor]:
    whole = (f"{TABLE}ngram_embedding", "per_layer_token_embd")
    if own.is_gguf or own.has(whole):
        return [(own.at("") if own.is_gguf else own).take(whole, None, None)]
    names = ((f"{whole[0]}.shard_{number}", "") for number in count())
    first = own.take(next(names), None, None)
    return [first, *(own.take(name, None, first.shape[1]) for name in takewhile(own.has, names))]


def _table(own: CheckpointReader, c: Config) -> NGrams:
    heads = (c.ngram_size - 1) * c.heads_per_ngram
    sizes = () if own.is_gguf else zip(HASHING, (c.ngram_size, heads, heads), strict=True)
    stored = [own.take((TABLE + name, ""), size, suffix="") for name, size in sizes]
    if c.eos_token_id is None or any(tensor.type != "I64" for tensor in stored):
        raise own.unusable("its n-grams need `eos_token_id`, and I64 numbers to be hashed with")

    def read_hashing() -> Hashing:
        read = (np.frombuffer(t.file.read(t.offset, t.size), "<i8") for t in stored)
        lists = [numbers.clip(0).tolist() for numbers in read]
        return Hashing(*(lists or (getattr(c, name) for name in HASHING)))

    return NGrams(_shards(own), heads, read_hashing, int(np.ravel(c.eos_token_id)[0]))


def add_to_streams(block: Block, own: CheckpointReader, c: Config, streams: Streams) -> None:
    """Each stream takes as much of the n-grams' value as it matches their key."""
    stream, taps = block.stream, c.ple_conv_kernel_size
    embedded = block.embed_ngrams(_table(own, c))
    keys, value = block.matmul_each(
        embedded,
        own.linear(("ple.key_proj", "ple_key"), stream.width, embedded.width),
        own.linear(("ple.value_proj", "ple_value"), streams.width, embedded.width),
    )
    keys = streams.norm(block, own, ("ple.norm_key", "ple_norm_key"), keys)
    queries = streams.norm(block, own, ("ple.norm_query", "ple_norm_query"), stream)
    shares = block.activate(block.match_streams(keys, queries, streams.count), SIGMOID)
    values = block.spread_to_streams(value, shares)
    block.add(values, stream)
    filters = own.vector(("ple.conv1d", "ple_conv1d"), stream.width, *[1] * (not own.is_gguf), taps)
    normed = streams.norm(block, own, ("ple.norm_conv", "ple_norm_conv"), values)
    block.causal_conv(
        normed, filters.then(lambda w: w.reshape(-1, taps).T), taps, c.ngram_size, stream
    )

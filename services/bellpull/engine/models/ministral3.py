"""Ministral 3 and Mistral Small: Mistral, whose queries may grow with their position."""

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import llama, rope
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.reader import CheckpointReader


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, rope.GGUF_KEYS)
    c = llama.read_config(reader)
    stored = reader.raw.get("yarn_log_multiplier")  # GGUF has no key for `mscale`
    heads = t.read_heads(reader, c, **({"mscale": 1, "mscale_all_dim": stored} if stored else {}))
    r = rope.rope_config(reader)
    heads = heads._replace(
        query_growth=(r.llama_4_scaling_beta, r.original_max_position_embeddings)
    )
    return t.decoder(reader, c, llama.layers(c, heads, c.sliding_window))

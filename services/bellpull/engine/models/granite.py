"""Granite and Granite MoE: Llama with four constant factors."""

from msgspec.structs import replace

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import read_experts, read_router
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import MoE
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, Positive

GGUF_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
ROUTER = "block_sparse_moe.router.layer"
STACKS = ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")


class Config(t.Config, kw_only=True):
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, GGUF_KEYS)
    c = reader.parse(reader.raw, Config)
    heads = t.read_heads(reader, c)._replace(scale=c.attention_multiplier)
    width, hidden = c.hidden_size, c.intermediate_size

    def layer(block: Block, own: CheckpointReader) -> None:
        stream = block.stream
        x = block.rms_norm(stream, own.vector(t.ATTENTION_NORM, width))
        t.attention(block, own, x, heads, add_to=stream, paired=own.is_gguf)
        x = block.rms_norm(stream, own.vector(t.MLP_NORM, width))
        if not c.num_experts:
            block.mlp(x, t.read_mlp(own, width, hidden), add_to=stream)
            return
        logits = block.matmul(x, read_router(own, ROUTER, c.num_experts, width))
        experts = read_experts(own, c.num_experts, width, hidden, STACKS)
        block.moe(x, logits, MoE(experts, c.num_experts_per_tok), add_to=stream)

    # Every branch is scaled before it is added. Dividing the residual stream by that factor does
    # the same, and the norms see no difference but in their epsilon.
    branch = c.residual_multiplier
    return t.decoder(
        reader,
        replace(c, rms_norm_eps=c.rms_norm_eps / branch**2),
        layer,
        embedding_scale=c.embedding_multiplier / branch,
        final_norm=reader.vector(t.FINAL_NORM, width).then(lambda w: w / c.logits_scaling),
    )

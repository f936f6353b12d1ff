"""Llama, and the models that share its architecture: SmolLM2, Mistral, and with experts Mixtral."""

from collections.abc import Callable

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import read_experts, read_router
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Heads, MoE
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader

EXPERTS = ("block_sparse_moe.experts", "w1", "w3", "w2")
ROUTERS = ("block_sparse_moe.gate", "mlp.gate")


def layers(
    c: t.Config, full: Heads, sliding_window: int = 0
) -> Callable[[Block, CheckpointReader], None]:
    width = c.hidden_size

    def layer(block: Block, own: CheckpointReader) -> None:
        stream = block.stream
        is_full = c.layer_types and c.is_full(block.layer, 1)
        heads = full if is_full else full._replace(sliding_window=sliding_window)
        x = block.rms_norm(stream, own.vector(t.ATTENTION_NORM, width))
        t.attention(block, own, x, heads, add_to=stream, paired=own.is_gguf)
        x = block.rms_norm(stream, own.vector(t.MLP_NORM, width))
        if not c.num_experts:
            block.mlp(x, t.read_mlp(own, width, c.intermediate_size), add_to=stream)
            return
        router = ROUTERS[own.has((ROUTERS[1], ""))]
        logits = block.matmul(x, read_router(own, router, c.num_experts, width))
        experts = read_experts(own, c.num_experts, width, c.intermediate_size, singles=EXPERTS)
        block.moe(x, logits, MoE(experts, c.num_experts_per_tok), add_to=stream)

    return layer


def read_config(reader: CheckpointReader) -> t.Config:
    if reader.raw.get("model_type") == "mistral":
        reader.raw.setdefault("sliding_window", 4096)
    return reader.parse(reader.raw, t.Config)


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint)
    c = read_config(reader)
    # Llama itself ignores any sliding window in its configuration.
    sliding_window = 0 if checkpoint.architecture == "llama" else c.sliding_window
    layer = layers(c, t.read_heads(reader, c), sliding_window)
    return t.decoder(reader, c, layer, takes_images=reader.is_gguf)  # it may be SmolVLM's

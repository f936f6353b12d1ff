"""Llama, and the models that share its architecture: SmolLM2, Mistral, and with experts Mixtral."""

from collections.abc import Callable

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import read_experts, read_router
from bellpull.engine.models.program import Block, Mixture, Model
from bellpull.engine.models.reader import Reader

EXPERTS = ("block_sparse_moe.experts", "w1", "w3", "w2")
ROUTERS = ("block_sparse_moe.gate", "mlp.gate")


def layers(reader: Reader, c: t.Config, window: int = 0) -> Callable[[Block, Reader], None]:
    full, width = t.read_heads(reader, c), c.hidden_size

    def layer(block: Block, own: Reader) -> None:
        stream = block.stream
        is_full = c.layer_types and c.is_full(block.layer, 1)
        heads = full if is_full else full._replace(window=window)
        x = block.norm(stream, own.vector(t.ATTENTION_NORM, width))
        t.attention(block, own, x, heads, add_to=stream, paired=own.is_gguf)
        x = block.norm(stream, own.vector(t.MLP_NORM, width))
        if not c.num_experts:
            block.mlp(x, t.read_mlp(own, width, c.intermediate_size), add_to=stream)
            return
        router = ROUTERS[own.has((ROUTERS[1], ""))]
        logits = block.multiply(x, read_router(own, router, c.num_experts, width))
        experts = read_experts(own, c.num_experts, width, c.intermediate_size, singles=EXPERTS)
        block.mix(x, logits, Mixture(experts, c.num_experts_per_tok), add_to=stream)

    return layer


def describe(checkpoint: Checkpoint) -> Model:
    reader = Reader(checkpoint, {"query_temperature": "attention.temperature_scale"})
    raw, rope = reader.raw, reader.section(reader.raw, "rope_parameters")
    if raw.get("query_temperature") or rope.get("llama_4_scaling_beta"):
        raise reader.unusable("queries that grow with their position (Ministral 3) are unsupported")
    if raw.get("model_type") == "mistral":
        raw.setdefault("sliding_window", 4096)
    c = reader.parse(raw, t.Config)
    # Llama itself ignores a window that its configuration has been left with.
    window = 0 if checkpoint.architecture == "llama" else c.sliding_window
    return t.decoder(reader, c, layers(reader, c, window))

"""Qwen2, which has biases, and Qwen3 and its MoE, which have a norm for each head."""

from collections.abc import Callable

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import read_experts, read_router
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Heads, Linear, Mlp, MoE
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, Count


class Config(t.Config, kw_only=True):
    use_sliding_window: bool = False
    max_window_layers: Count = 0  # this many layers, from the first, have full attention
    norm_topk_prob: bool = False


def _experts(own: CheckpointReader, c: Config) -> list[Mlp]:
    """Qwen3-VL's published folders have each expert's matrices transposed."""
    count, width, hidden = c.num_experts, c.hidden_size, c.moe_intermediate_size
    names = [(f"mlp.experts.{name}_proj", "") for name in ("gate_up", "down")]
    if not own.is_gguf and own.has(names[0], ""):
        joined, down = (own.take(name, count, None, None, suffix="") for name in names)
        if (joined.shape[1:], down.shape[1:]) == ((width, 2 * hidden), (hidden, width)):
            pairs = (both.transposed().cut(hidden) for both in joined.cut(width))
            return [
                Mlp(Linear(gate), Linear(up), Linear(last.transposed()))
                for (gate, up), last in zip(pairs, down.cut(hidden), strict=True)
            ]
    return read_experts(own, count, width, hidden)


def layers(
    c: Config, heads: Heads, has_head_norms: bool = True
) -> Callable[[Block, CheckpointReader], None]:
    width, head_norms = c.hidden_size, (t.QUERY_NORM, t.KEY_NORM) if has_head_norms else ()

    def layer(block: Block, own: CheckpointReader) -> None:
        stream, number = block.stream, block.layer
        is_full = c.is_full(number, 1) if c.layer_types else number < c.max_window_layers
        slides = c.use_sliding_window and (c.num_experts > 0 or not is_full)
        own_heads = heads._replace(sliding_window=c.sliding_window if slides else 0)
        x = block.rms_norm(stream, own.vector(t.ATTENTION_NORM, width))
        norms = [own.vector(name, heads.size) for name in head_norms]
        t.attention(block, own, x, own_heads, add_to=stream, head_norms=norms)
        x = block.rms_norm(stream, own.vector(t.MLP_NORM, width))
        if not c.num_experts:
            block.mlp(x, t.read_mlp(own, width, c.intermediate_size), add_to=stream)
            return
        logits = block.matmul(x, read_router(own, "mlp.gate", c.num_experts, width))
        moe = MoE(_experts(own, c), c.num_experts_per_tok, c.norm_topk_prob or own.is_gguf)
        block.moe(x, logits, moe, add_to=stream)

    return layer


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint)
    c = reader.parse(reader.raw, Config)
    layer = layers(c, t.read_heads(reader, c), checkpoint.architecture != "qwen2")
    return t.decoder(reader, c, layer)

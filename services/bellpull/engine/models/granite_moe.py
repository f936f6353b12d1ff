"""Granite MoE: Llama's attention, routed experts, and four constant factors."""

from dataclasses import replace

from bellpull.engine.models.spec import FeedForward, Mlp, Model, Positive, Size
from bellpull.engine.models.transformer import Builder, Config
from bellpull.engine.weights.checkpoint import Checkpoint

GGUF_KEYS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
ROUTER = ("block_sparse_moe.router.layer", "ffn_gate_inp")
# In safetensors one tensor has each expert's gate, and then its up.
GATE = ("block_sparse_moe.input_linear", "ffn_gate_exps")
UP = ("", "ffn_up_exps")
DOWN = ("block_sparse_moe.output_linear", "ffn_down_exps")


class GraniteConfig(Config, kw_only=True):
    num_local_experts: Size
    num_experts_per_tok: Size
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def describe(checkpoint: Checkpoint) -> Model:
    builder = Builder(checkpoint, GGUF_KEYS)
    config = builder.config(GraniteConfig)
    width, hidden, experts = config.hidden_size, config.intermediate_size, config.num_local_experts

    def feed_forward(n: int) -> FeedForward:
        if builder.is_gguf:
            gates, ups = (
                builder.take(t, experts, hidden, width, layer=n).cut(hidden) for t in (GATE, UP)
            )
        else:
            halves = builder.take(GATE, experts, 2 * hidden, width, layer=n).cut(hidden)
            gates, ups = halves[::2], halves[1::2]
        downs = builder.take(DOWN, experts, width, hidden, layer=n).cut(width)
        router = builder.take(ROUTER, experts, width, layer=n)
        return FeedForward(list(map(Mlp, gates, ups, downs)), router, config.num_experts_per_tok)

    model = builder.model(config, feed_forward, config.attention_multiplier)
    # Every branch is scaled before it is added. Dividing the residual stream by that factor does
    # the same, and the norms see no difference but in their epsilon.
    branch = config.residual_multiplier
    return replace(
        model,
        embedding_scale=config.embedding_multiplier / branch,
        norm_epsilon=config.rms_norm_eps / branch**2,
        logit_scale=1 / config.logits_scaling,
    )

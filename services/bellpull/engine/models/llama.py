"""Llama, and the models that share its architecture, such as SmolLM2."""

from bellpull.engine.models.spec import FeedForward, Mlp, Model
from bellpull.engine.models.transformer import Builder, Config
from bellpull.engine.weights.checkpoint import Checkpoint


def describe(checkpoint: Checkpoint) -> Model:
    builder = Builder(checkpoint)
    config = builder.config(Config)
    width, hidden = config.hidden_size, config.intermediate_size

    def feed_forward(n: int) -> FeedForward:
        gate = builder.take(("mlp.gate_proj", "ffn_gate"), hidden, width, layer=n)
        up = builder.take(("mlp.up_proj", "ffn_up"), hidden, width, layer=n)
        down = builder.take(("mlp.down_proj", "ffn_down"), width, hidden, layer=n)
        return FeedForward([Mlp(gate, up, down)])

    return builder.model(config, feed_forward)

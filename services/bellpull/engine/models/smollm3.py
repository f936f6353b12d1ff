"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import llama
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Rope
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, Size


class Config(t.Config, kw_only=True):
    no_rope_layers: tuple[int, ...] = ()  # despite the name, 1 for a layer that has RoPE
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    tie_word_embeddings: bool = True


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint)
    c = reader.parse(reader.raw, Config)
    heads, window = t.read_heads(reader, c, rope_theta=2e6), c.sliding_window * c.use_sliding_window
    with_rope = llama.layers(c, heads, window if c.layer_types else 0)
    without = llama.layers(c, heads._replace(rope=Rope([])), window)

    def layer(block: Block, own: CheckpointReader) -> None:
        listed = c.no_rope_layers[block.layer :]
        has_rope = listed[0] if listed else (block.layer + 1) % c.no_rope_layer_interval
        (with_rope if has_rope else without)(block, own)

    return t.decoder(reader, c, layer)

"""GLM-4.5 to 4.7: attention with biases and partial RoPE, before DeepSeek's MLPs."""

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import sigmoid_moe
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, sigmoid_moe.GGUF_KEYS)
    c = sigmoid_moe.read_config(reader, sigmoid_moe.Config)
    heads, width = t.read_heads(reader, c, partial_rotary_factor=0.5), c.hidden_size

    def layer(block: Block, own: CheckpointReader) -> None:
        x = block.rms_norm(block.stream, own.vector(t.ATTENTION_NORM, width))
        names = (t.QUERY_NORM, t.KEY_NORM) if own.has(t.QUERY_NORM) else ()
        norms = [own.vector(name, heads.size) for name in names]
        t.attention(block, own, x, heads, add_to=block.stream, head_norms=norms)
        x = block.rms_norm(block.stream, own.vector(t.POST_ATTENTION_NORM, width))
        sigmoid_moe.mlp(block, own, x, c)

    return t.decoder(reader, c, layer)

"""Gemma 3: mostly sliding layers with a RoPE of their own, and a norm after each branch too."""

from typing import Literal

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import GELU
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, HeadSize, Positive, Size
from bellpull.engine.models.rope import make_rope, rope_config

GGUF_KEYS = {
    "rope_local_base_freq": "rope.freq_base_swa",
    "sliding_window_pattern": "attention.sliding_window_pattern",
}
MLP_NORM = ("pre_feedforward_layernorm", "ffn_norm")
POST_MLP_NORM = ("post_feedforward_layernorm", "post_ffw_norm")
LAYERS_OF_27B = 62


class Config(t.Config, kw_only=True):
    """The larger models' configurations leave these defaults out."""

    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: HeadSize = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    sliding_window_pattern: Size = 6
    query_pre_attn_scalar: Positive = 256.0
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False] = False


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint, GGUF_KEYS)
    c = reader.parse({"sliding_window": 4096} | reader.raw, Config)
    width, scalar = c.hidden_size, c.query_pre_attn_scalar
    if reader.is_gguf:  # GGUF does not store the scalar
        is_27b = c.num_hidden_layers == LAYERS_OF_27B
        scalar = width / c.num_attention_heads if is_27b else c.head_dim
    full = t.read_heads(reader, c, rope_theta=1e6)
    full = full._replace(scale=scalar**-0.5, sees_whole_grids=True)
    local_rope = make_rope(rope_config(reader, "sliding_attention"), full.size)
    sliding = (
        full._replace(rope=local_rope, sliding_window=c.sliding_window)
        if c.sliding_window
        else full
    )

    def layer(block: Block, own: CheckpointReader) -> None:
        stream = block.stream
        heads = full if c.is_full(block.layer, c.sliding_window_pattern) else sliding
        x = block.rms_norm(stream, t.offset_norm(own, t.ATTENTION_NORM, width))
        norms = [t.offset_norm(own, name, heads.size) for name in (t.QUERY_NORM, t.KEY_NORM)]
        x = t.attention(block, own, x, heads, head_norms=norms)
        block.rms_norm(x, t.offset_norm(own, t.POST_ATTENTION_NORM, width), add_to=stream)
        x = block.rms_norm(stream, t.offset_norm(own, MLP_NORM, width))
        x = block.mlp(x, t.read_mlp(own, width, c.intermediate_size), GELU)
        block.rms_norm(x, t.offset_norm(own, POST_MLP_NORM, width), add_to=stream)

    final_norm = t.offset_norm(reader, t.FINAL_NORM, width)
    return t.decoder(
        reader, c, layer, embedding_scale=width**0.5, final_norm=final_norm, takes_images=True
    )

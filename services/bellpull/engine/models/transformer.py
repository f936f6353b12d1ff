"""What the decoder families have in common: Llama's configuration, attention and tensor names."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec

from bellpull.engine.models.rope import frequencies, rope_of
from bellpull.engine.models.spec import (
    Attention,
    FeedForward,
    Layer,
    Model,
    Positive,
    Projections,
    Size,
    TensorPicker,
    parse_config,
)
from bellpull.engine.weights.checkpoint import Checkpoint, Tensor

Name = tuple[str, str]  # in safetensors and in GGUF

EMBEDDING = ("model.embed_tokens", "token_embd")
FINAL_NORM = ("model.norm", "output_norm")
HEAD = ("lm_head", "output")
GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}


class Config(msgspec.Struct, kw_only=True):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False


C = TypeVar("C", bound=Config)


class Builder:
    def __init__(
        self, checkpoint: Checkpoint, more_gguf_keys: dict[str, str] | None = None
    ) -> None:
        self.is_gguf = checkpoint.format == "gguf"
        self._checkpoint = checkpoint
        self._tensors = TensorPicker(checkpoint)
        self._raw: dict[str, Any] = checkpoint.config
        if self.is_gguf:

            def value(key: str) -> Any:
                return checkpoint.config.get(f"{checkpoint.architecture}.{key}")

            keys = GGUF_KEYS | (more_gguf_keys or {})
            self._raw = {ours: value(theirs) for ours, theirs in keys.items()}
            self._raw["rope_scaling"] = {k: value(f"rope.scaling.{k}") for k in ("type", "factor")}

    def config(self, kind: type[C]) -> C:
        return parse_config(self._checkpoint, self._raw, kind)

    def take(self, name: Name, *shape: int | None, layer: int | None = None) -> Tensor:
        prefix = "" if layer is None else f"{('model.layers', 'blk')[self.is_gguf]}.{layer}."
        return self._tensors.take(f"{prefix}{name[self.is_gguf]}.weight", *shape)

    def _attention(self, config: Config, scale: float | None) -> Attention:
        heads = config.num_attention_heads
        head_size = config.head_dim or config.hidden_size // heads
        rope = frequencies(rope_of(self._checkpoint, self._raw), head_size)
        if "rope_freqs.weight" in self._tensors:  # how GGUF stores Llama 3's scaling
            rope = (rope / self._tensors.take("rope_freqs.weight", len(rope)).floats()).tolist()
        scale = scale or max(head_size, 1) ** -0.5
        return Attention(heads, config.num_key_value_heads or heads, head_size, scale, rope)

    def _layer(self, n: int, width: int, attention: Attention, mlp: FeedForward) -> Layer:
        queries, keys = (count * attention.head_size for count in attention[:2])
        projections = Projections(
            self.take(("self_attn.q_proj", "attn_q"), queries, width, layer=n),
            self.take(("self_attn.k_proj", "attn_k"), keys, width, layer=n),
            self.take(("self_attn.v_proj", "attn_v"), keys, width, layer=n),
            self.take(("self_attn.o_proj", "attn_output"), width, queries, layer=n),
        )
        before_attention = self.take(("input_layernorm", "attn_norm"), width, layer=n)
        before_mlp = self.take(("post_attention_layernorm", "ffn_norm"), width, layer=n)
        return Layer(attention, before_attention, before_mlp, projections, mlp)

    def model(
        self,
        config: Config,
        feed_forward: Callable[[int], FeedForward],
        attention_scale: float | None = None,
    ) -> Model:
        width, attention = config.hidden_size, self._attention(config, attention_scale)
        numbers = range(config.num_hidden_layers)
        layers = [self._layer(n, width, attention, feed_forward(n)) for n in numbers]
        embedding = self.take(EMBEDDING, None, width)
        is_tied = (
            "output.weight" not in self._tensors if self.is_gguf else config.tie_word_embeddings
        )
        model = Model(
            context=config.max_position_embeddings,
            norm_epsilon=config.rms_norm_eps,
            embedding=embedding,
            layers=layers,
            final_norm=self.take(FINAL_NORM, width),
            head=None if is_tied else self.take(HEAD, *embedding.shape),
            rope_pairs_adjacent=self.is_gguf,
        )
        self._tensors.finish(unneeded=("rotary_emb.inv_freq", "lm_head.weight"))
        return model

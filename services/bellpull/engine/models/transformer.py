"""What the decoder families have in common: Llama's configuration, parts and tensor names."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import Tensor
from bellpull.engine.models.graph import DraftLayer, ModelGraph
from bellpull.engine.models.parts import Heads, Linear, Mlp, Name, Value, Vector
from bellpull.engine.models.program import Block, Program
from bellpull.engine.models.reader import (
    CheckpointReader,
    Count,
    HeadSize,
    LayerCount,
    Positive,
    Size,
)
from bellpull.engine.models.rope import read_rope
from bellpull.errors import SetupError

EMBEDDING = ("embed_tokens", "token_embd")
FINAL_NORM = ("norm", "output_norm")
HEADS = (("lm_head", "output"), ("language_model.lm_head", "output"))
ATTENTION_NORM = ("input_layernorm", "attn_norm")
MLP_NORM = ("post_attention_layernorm", "ffn_norm")
# For families in which GGUF uses this name and not "ffn_norm".
POST_ATTENTION_NORM = ("post_attention_layernorm", "post_attention_norm")
FIRST_NORMS = (ATTENTION_NORM, ("attn_hyper_connection.hc_norm", "hc_attn_norm"))
DRAFT_KEYS = {"num_nextn_predict_layers": "nextn_predict_layers"}
QUERY = ("self_attn.q_proj", "attn_q")
KEY = ("self_attn.k_proj", "attn_k")
VALUE = ("self_attn.v_proj", "attn_v")
JOINED = ("self_attn.qkv_proj", "attn_qkv")
OUTPUT = ("self_attn.o_proj", "attn_output")
QUERY_NORM = ("self_attn.q_norm", "attn_q_norm")
KEY_NORM = ("self_attn.k_norm", "attn_k_norm")
MLP = (("mlp.gate_proj", "ffn_gate"), ("mlp.up_proj", "ffn_up"), ("mlp.down_proj", "ffn_down"))
# transformers 5.17 saves indexed_attention as qwen_sparse_attention.
FullAttention = Literal["full_attention", "indexed_attention", "qwen_sparse_attention"]
LayerType = Literal[FullAttention, "sliding_attention", "linear_attention"]
# Makes a model's draft layer, if it has one, from its program, its embedding and its output head.
Drafter = Callable[[Program, Tensor, Linear], DraftLayer | None]


class Config(msgspec.Struct, kw_only=True):
    hidden_size: Size
    intermediate_size: Count = 0
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: HeadSize | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    sliding_window: Count = 0
    layer_types: list[LayerType] = []
    final_logit_softcapping: Positive | None = None
    num_experts: Count = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Count = 0

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("`layer_types` has too few layers")

    def is_full(self, layer: int, period: int) -> bool:
        """Unless the layers are listed, the last of each period has full attention."""
        if self.layer_types:
            return self.layer_types[layer] in get_args(FullAttention)
        return (layer + 1) % period == 0


class _Drafts(msgspec.Struct):
    num_nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=16)] = 0


C = TypeVar("C", bound=Config)


def read_heads(reader: CheckpointReader, c: Config, **rope_defaults: Any) -> Heads:
    count = c.num_attention_heads
    size = c.head_dim or min(max(1, c.hidden_size // count), 1 << 16)
    rope = read_rope(reader, size, **rope_defaults)
    return Heads(count, c.num_key_value_heads or count, size, rope)


def read_projections(own: CheckpointReader, width: int, queries: int, keys: int) -> list[Linear]:
    """The matrices of the queries, the keys and the values, whether stored apart or joined."""
    parts = ((QUERY, 0, queries), (KEY, queries, keys), (VALUE, queries + keys, keys))
    if own.has(QUERY) or not own.has(JOINED):
        return [own.linear(name, rows, width) for name, _, rows in parts]
    tensor, bias, *_ = own.linear(JOINED, queries + 2 * keys, width)

    def part(first: int, rows: int) -> Linear:
        return Linear(tensor.rows(first, rows), bias and bias.then(lambda b: b[first:][:rows]))

    return [part(first, rows) for _, first, rows in parts]


def _unpair(linear: Linear, size: int) -> Linear:
    bias = linear.bias and linear.bias.then(lambda b: b.reshape(-1, size // 2, 2).swapaxes(1, 2))
    return linear._replace(bias=bias, paired_rows=size)


def attention(
    block: Block,
    own: CheckpointReader,
    x: Value,
    heads: Heads,
    *,
    add_to: Value | None = None,
    paired: bool = False,
    head_norms: Sequence[Vector] = (),
    sinks: Vector | None = None,
) -> Value:
    """`paired` says that the file has the two rows of each RoPE pair side by side."""
    rows = heads.queries * heads.size
    weights = read_projections(own, x.width, rows, heads.keys * heads.size)
    if paired:
        weights[:2] = (_unpair(linear, heads.size) for linear in weights[:2])
    projected = block.matmul_each(x, *weights)
    for value, norm in zip(projected, head_norms, strict=False):
        block.rms_norm(value, norm, in_place=True)
    attended = block.attend(heads, *projected, sinks=sinks)
    return block.matmul(attended, own.linear(OUTPUT, x.width, rows), add_to)


def read_mlp(own: CheckpointReader, width: int, hidden: int, names: Sequence[Name] = MLP) -> Mlp:
    gate, up, down = names
    return Mlp(
        own.linear(gate, hidden, width),
        own.linear(up, hidden, width),
        own.linear(down, width, hidden),
    )


def offset_norm(reader: CheckpointReader, name: Name, size: int) -> Vector:
    """For families whose folders hold a norm's weights minus 1. GGUF files have the 1 added."""
    stored = reader.vector(name, size)
    return stored if reader.is_gguf else stored.then(lambda weights: weights + 1)


def decoder(
    reader: CheckpointReader,
    c: Config,
    layer: Callable[[Block, CheckpointReader], None],
    *,
    embedding_scale: float = 1.0,
    final_norm: Vector | Callable[[Block, Value], Value] | None = None,
    also_carried: Sequence[int] = (),
    after_embedding: Callable[[Block], object] | None = None,
    takes_images: bool = False,
    streams: int = 1,  # of hyper-connections, each of which begins as the embedding
    drafter: Drafter | None = None,
) -> ModelGraph:
    """An embedding, `layer` for each layer, a norm, and the output head or pooling."""
    width = c.hidden_size
    program = Program.carrying([streams * width, *also_carried], c.rms_norm_eps)
    entry, exit_ = Block(program), Block(program)
    embedding = reader.take(EMBEDDING, None, width)
    embedded = entry.stream if streams == 1 else entry.new(width)
    entry.embed(embedding, embedding_scale, embedded)
    if takes_images:
        entry.input_embeddings(embedded)
    if streams > 1:
        entry.gather([embedded], [range(width)] * streams, entry.stream)
    if after_embedding:
        after_embedding(entry)
    layers = [Block(program, number) for number in range(c.num_hidden_layers)]
    for block in layers:
        layer(block, reader.layer(block.layer))

    norm, draft, problem = final_norm or reader.vector(FINAL_NORM, width), None, ""
    output = _last_row(exit_, reader) if reader.pooling else exit_.stream
    output = exit_.rms_norm(output, norm) if isinstance(norm, Vector) else norm(exit_, output)
    settings = repr((c, [cache.heads for cache in program.caches]))
    if not reader.pooling:
        head = _head(reader.at(""), c, embedding)
        output = exit_.matmul(output, head)
        if cap := c.final_logit_softcapping:
            exit_.activate(output, _core.Gating(_core.Activation.SOFT_CAP, cap))
        try:
            # Without its name, no adapter finds it, and the core shares the exit's matrix.
            draft = drafter(program, embedding, head._replace(name=None)) if drafter else None
        except SetupError as error:  # as in a model that was pruned, but for that layer
            problem = str(error)
    reader.finish()
    return ModelGraph(
        *(program, entry, layers, exit_, output, c.max_position_embeddings),
        settings=settings,
        pooling=reader.pooling,
        draft=draft,
        draft_problem=problem,
    )


def _head(root: CheckpointReader, c: Config, embedding: Tensor) -> Linear:
    name = next((name for name in HEADS if root.has(name)), HEADS[0])
    is_tied = not root.has(name) if root.is_gguf else c.tie_word_embeddings
    return Linear(embedding, name=name) if is_tied else root.linear(name, *embedding.shape)


def main_layers(reader: CheckpointReader, c: C) -> C:
    """Leaves out the draft layers, which a GGUF file counts and some folders number after the
    others. Their tensors need not be taken."""
    drafts = reader.parse(reader.raw, _Drafts).num_nextn_predict_layers
    count = c.num_hidden_layers - drafts * reader.is_gguf
    if count <= 0 or not any(reader.layer(0).has(name) for name in FIRST_NORMS):
        raise reader.unusable(
            "it lacks its first layer. If it has only draft layers, give it to --model-draft"
        )
    for number in range(count, count + drafts):
        reader.layer(number).skip()
    reader.skip(("mtp.", "mtp."))
    return msgspec.structs.replace(c, num_hidden_layers=count)


def _last_row(exit_: Block, reader: CheckpointReader) -> Value:
    """A decoder that embeds. Only its last row has seen all of a text."""
    if reader.raw.get("is_causal") is False or reader.raw.get("use_bidirectional_attention"):
        raise reader.unusable("a decoder whose attention looks both ways is not supported")
    if reader.pooling and reader.pooling.mode != "last":
        raise SetupError(
            f"{reader.path} is a decoder with {reader.pooling.mode} pooling, which is not "
            "supported; choose one that pools its last token, or a BERT or XLM-RoBERTa model"
        )
    for name in HEADS:
        reader.at("").skip((f"{name[0]}.", f"{name[1]}."))
    return exit_.pool(exit_.stream, "last")

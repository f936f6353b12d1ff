"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases."""

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import Checkpoint, Tensor, mxfp4
from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import GGUF_STACKS, read_experts, read_router
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Linear, Mlp, MoE, Vector
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, Positive, vector_of

SINKS = ("self_attn.sinks", "attn_sinks.weight")
MXFP4_BLOCK = 32


class Config(t.Config, kw_only=True):
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702


def _biases(own: CheckpointReader, name: tuple[str, str], count: int, rows: int) -> list[Vector]:
    stack = own.take(name, count, rows, suffix=".bias" if own.is_gguf else "_bias")
    return [vector_of(row) for row in stack.cut(1)]


def _from_gguf(own: CheckpointReader, count: int, width: int, hidden: int) -> list[Mlp]:
    sizes = zip(GGUF_STACKS, (hidden, hidden, width), strict=True)
    biases = zip(*(_biases(own, ("", name), count, rows) for name, rows in sizes), strict=True)
    return [
        Mlp(*(part._replace(bias=bias) for part, bias in zip(mlp, own_biases, strict=True)))
        for mlp, own_biases in zip(read_experts(own, count, width, hidden), biases, strict=True)
    ]


def _stack(
    own: CheckpointReader, part: str, count: int, rows: int, columns: int
) -> list[tuple[Tensor, Vector]]:
    name = (f"mlp.experts.{part}", "")
    if own.has(name, "_blocks"):
        shape = (count, rows, columns // MXFP4_BLOCK)
        blocks = own.take(name, *shape, MXFP4_BLOCK // 2, suffix="_blocks")
        matrices = mxfp4(blocks, own.take(name, *shape, suffix="_scales")).cut(rows)
    else:
        stack = own.take(name, count, columns, rows, suffix="")
        matrices = [matrix.transposed() for matrix in stack.cut(columns)]
    return list(zip(matrices, _biases(own, name, count, rows), strict=True))


def _from_folder(own: CheckpointReader, count: int, width: int, hidden: int) -> list[Mlp]:
    """A folder interleaves the rows of the gate and up projections."""

    def half(both: tuple[Tensor, Vector], first: int) -> Linear:
        return Linear(both[0].every_other(first), both[1].then(lambda bias: bias[first::2]))

    joined = _stack(own, "gate_up_proj", count, 2 * hidden, width)
    downs = _stack(own, "down_proj", count, width, hidden)
    return [
        Mlp(half(j, 0), half(j, 1), Linear(*down)) for j, down in zip(joined, downs, strict=True)
    ]


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint)
    c = reader.parse(reader.raw, Config)
    # GGUF has no key for `truncate`.
    full = t.read_heads(reader, c, rope_theta=150000.0, truncate=not reader.is_gguf)
    width, count = c.hidden_size, c.num_experts
    gating = _core.Gating(_core.Activation.CLAMPED_SILU, c.swiglu_limit, c.swiglu_alpha)

    def layer(block: Block, own: CheckpointReader) -> None:
        stream = block.stream
        heads = (
            full if c.is_full(block.layer, 2) else full._replace(sliding_window=c.sliding_window)
        )
        x = block.rms_norm(stream, own.vector(t.ATTENTION_NORM, width))
        sinks = own.vector(SINKS, heads.queries, suffix="")
        t.attention(block, own, x, heads, add_to=stream, sinks=sinks)
        x = block.rms_norm(stream, own.vector(t.POST_ATTENTION_NORM, width))
        logits = block.matmul(x, read_router(own, "mlp.router", count, width))
        experts = (_from_gguf if own.is_gguf else _from_folder)(
            own, count, width, c.intermediate_size
        )
        block.moe(x, logits, MoE(experts, c.num_experts_per_tok, gating=gating), add_to=stream)

    return t.decoder(reader, c, layer)

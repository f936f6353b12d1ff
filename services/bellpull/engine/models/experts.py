"""Routers and experts, in the several ways that files store them."""

from bellpull.engine.loading.weights.checkpoint import Tensor
from bellpull.engine.models.parts import Linear, Mlp, Name
from bellpull.engine.models.reader import CheckpointReader
from bellpull.engine.models.transformer import read_mlp

GGUF_ROUTER = "ffn_gate_inp"
GGUF_STACKS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
GGUF_JOINED = "ffn_gate_up_exps"
GGUF_SINGLE = ("ffn_gate", "ffn_up", "ffn_down")


def read_router(own: CheckpointReader, name: str, experts: int, width: int) -> Linear:
    return own.linear((name, GGUF_ROUTER), experts, width)._replace(is_precise=True)


def read_experts(
    own: CheckpointReader,
    count: int,
    width: int,
    hidden: int,
    stacks: tuple[str, str] = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    singles: tuple[str, ...] = ("mlp.experts", "gate_proj", "up_proj", "down_proj"),
) -> list[Mlp]:
    """`stacks` and `singles` are the names in a folder: of the tensors that hold all experts, and
    of those that hold one each."""

    def stack(name: Name, rows: int, columns: int) -> Tensor:
        return own.take(name, count, rows, columns, suffix=".weight" if own.is_gguf else "")

    def single(number: int) -> Mlp:
        names = zip(singles[1:], GGUF_SINGLE, strict=True)
        numbered = [(f"{singles[0]}.{number}.{a}", f"{b}.{number}") for a, b in names]
        return read_mlp(own, width, hidden, numbered)

    joined, down = (stacks[0], GGUF_JOINED), (stacks[1], GGUF_STACKS[2])
    if own.has(joined, ".weight" if own.is_gguf else ""):
        halves = stack(joined, 2 * hidden, width).cut(hidden)
        gates, ups = halves[::2], halves[1::2]
    elif own.is_gguf and own.has(down):
        gates, ups = (stack(("", name), hidden, width).cut(hidden) for name in GGUF_STACKS[:2])
    else:
        return [single(number) for number in range(count)]
    downs = stack(down, width, hidden).cut(width)
    return [Mlp(*map(Linear, parts)) for parts in zip(gates, ups, downs, strict=True)]

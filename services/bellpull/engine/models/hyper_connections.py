"""Qwen3.8's residual streams, of which each branch reads a gated mean, and adds to all."""

from collections.abc import Callable
from dataclasses import dataclass

from bellpull.engine.models import transformer as t
from bellpull.engine.models.parts import SIGMOID, SILU, Linear, Name, Value
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader

# What the names of one connection's tensors begin with.
ATTENTION = ("attn_hyper_connection.", "hc_attn_")
MLP = ("mlp_hyper_connection.", "hc_ffn_")
FINAL = ("hyper_connection_mixer.", "output_hc_")
DRAFT_FINAL = ("hyper_connection_mixer.", "nextn.hc_head_")


@dataclass(frozen=True)
class Streams:
    count: int
    width: int  # of each
    rank: int  # of the gates

    def norm(self, block: Block, own: CheckpointReader, name: Name, x: Value) -> Value:
        return block.rms_norm(x, t.offset_norm(own, name, x.width), run=self.width)

    def read(
        self, block: Block, own: CheckpointReader, start: Name, x: Value, *others: Linear
    ) -> list[Value]:
        """The streams' gated mean, and what the other matrices make of the normalised streams."""
        normed = self.norm(block, own, (f"{start[0]}hc_norm", f"{start[1]}norm"), x)
        down, up = ((f"{start[0]}input_mix_weight_{n}", start[1] + n) for n in ("down", "up"))
        low, *rest = block.matmul_each(normed, own.linear(down, self.rank, x.width), *others)
        block.activate(block.scale(low, 1 / self.count), SILU)
        gates = block.matmul(low, own.linear(up, x.width, self.rank))
        return [block.mean_of_streams(block.activate(gates, SIGMOID, normed), self.count), *rest]

    def add(
        self, block: Block, own: CheckpointReader, start: Name, branch: Callable[[Value], Value]
    ) -> None:
        name = (f"{start[0]}block_inject_weight", f"{start[1]}inject")
        inject = own.linear(name, self.count, block.stream.width)._replace(is_precise=True)
        x, shares = self.read(block, own, start, block.stream, inject)
        block.activate(block.scale(shares, 1 / self.count), SIGMOID)
        block.spread_to_streams(branch(x), shares, 2, add_to=block.stream)

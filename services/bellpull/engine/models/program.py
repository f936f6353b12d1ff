"""A model as data: blocks of steps on registers of activations (engine_core/model/spec.h).

Nothing is read from the model's files until a step is made for the core.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import Tensor
from bellpull.engine.models.parts import (
    SILU,
    Cache,
    GatedDeltaNet,
    Heads,
    Linear,
    Mlp,
    MoE,
    NGrams,
    Source,
    Value,
    Vector,
)
from bellpull.errors import SetupError


def _listed(vector: Vector | None) -> list[float]:
    values: list[float] = vector.read().tolist() if vector else []
    return values


def _for_core(linear: Linear, source: Source) -> _core.Linear:
    bias = linear.bias.read() if linear.bias else None
    return _core.Linear(source.tensor(linear), bias, source.adapters(linear))


@dataclass
class Program:
    """What a model's blocks share: the norms' epsilon, the registers and the KV caches."""

    epsilon: float
    carried: list[Value]  # from layer to layer; the first is the residual stream
    widths: list[int]
    caches: list[Cache] = field(default_factory=list)
    registers: dict[tuple[int, int], int] = field(default_factory=dict)

    @classmethod
    def carrying(cls, widths: Sequence[int], epsilon: float) -> "Program":
        return cls(epsilon, [Value(*pair) for pair in enumerate(widths)], list(widths))


class Block:
    """A layer, or what comes before or after the layers. Each method adds a step.

    A result is a new value, unless `add_to` names one that it is added to.
    """

    def __init__(self, program: Program, layer: int = -1) -> None:
        self.program = program
        self.layer = layer
        self.stream = program.carried[0]
        self.steps: list[Callable[[Source], Any]] = []
        self.tables: list[Linear] = []  # embedding tables; a window reads only a few rows
        self.on_disk: list[Tensor] = []  # tables that are never loaded
        self.matrices: list[Linear] = []
        self.experts: MoE | None = None
        self.cache: Cache | None = None
        self.state_bytes = 0  # of one sequence, in its recurrent steps
        self.input_width = 0  # of the rows that it takes in place of tokens
        self._made: Counter[int] = Counter()

    def new(self, width: int) -> Value:
        """Blocks run one at a time, so the nth value of a width has one register in all of them."""
        self._made[width] += 1
        widths = self.program.widths
        register = self.program.registers.setdefault((width, self._made[width]), len(widths))
        if register == len(widths):
            widths.append(width)
        return Value(register, width)

    def embed(
        self, table: Tensor, scale: float, out: Value, by: _core.EmbedBy = _core.EmbedBy.TOKEN
    ) -> Value:
        self.tables.append(linear := Linear(table, is_precise=by != _core.EmbedBy.TOKEN))
        self.steps.append(
            lambda source: _core.Embed(source.tensor(linear), scale, out.register, by)
        )
        return out

    def input_embeddings(self, out: Value) -> Value:
        self.input_width = out.width
        self.steps.append(lambda _: _core.InputEmbeddings(out.register))
        return out

    def rms_norm(
        self,
        x: Value,
        weight: Vector,
        *,
        add_to: Value | None = None,
        in_place: bool = False,
        run: int = 0,
        epsilon: float | None = None,
    ) -> Value:
        """Each `run` of columns is normalised on its own: by default, as many as `weight` has."""
        out = add_to or (x if in_place else self.new(x.width))
        rest = (epsilon or self.program.epsilon, out.register, add_to is not None, run)
        self.steps.append(lambda _: _core.Norm(x.register, _listed(weight), [], *rest))
        return out

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, in_place: bool = False) -> Value:
        out = x if in_place else self.new(x.width)
        rest = (self.program.epsilon, out.register, False)
        self.steps.append(lambda _: _core.Norm(x.register, _listed(weight), _listed(bias), *rest))
        return out

    def _matmul(self, x: Value, weights: Sequence[Linear], outs: list[Value], add: bool) -> None:
        self.matrices += weights
        registers = [out.register for out in outs]
        self.steps.append(
            lambda source: _core.Matmul(
                x.register, [_for_core(linear, source) for linear in weights], registers, add
            )
        )

    def matmul_each(self, x: Value, *weights: Linear) -> list[Value]:
        """Faster than one by one: the input is quantised once."""
        outs = [self.new(linear.tensor.shape[0]) for linear in weights]
        self._matmul(x, weights, outs, False)
        return outs

    def matmul(self, x: Value, weights: Linear, add_to: Value | None = None) -> Value:
        out = add_to or self.new(weights.tensor.shape[0])
        self._matmul(x, [weights], [out], add_to is not None)
        return out

    def head_matmul(self, x: Value, weights: Sequence[Linear]) -> Value:
        """Each head of `x` times a matrix of its own."""
        self.matrices += weights
        out = self.new(len(weights) * weights[0].tensor.shape[0])
        self.steps.append(
            lambda source: _core.HeadMatmul(
                x.register, [_for_core(linear, source) for linear in weights], out.register
            )
        )
        return out

    def mlp(
        self, x: Value, mlp: Mlp, gating: _core.Gating = SILU, add_to: Value | None = None
    ) -> Value:
        self.matrices += [mlp.gate, mlp.up]
        hidden = self.new(mlp.gate.tensor.shape[0])
        self.steps.append(
            lambda source: _core.GatedMatmul(
                x.register,
                _for_core(mlp.gate, source),
                _for_core(mlp.up, source),
                gating,
                hidden.register,
            )
        )
        return self.matmul(hidden, mlp.down, add_to)

    def moe(self, x: Value, logits: Value, moe: MoE, add_to: Value | None = None) -> Value:
        if not 0 < moe.used <= len(moe.mlps):
            raise SetupError(
                f"the model's configuration has each token use {moe.used} of its "
                f"{len(moe.mlps)} experts; download the model again"
            )
        self.experts = moe
        out = add_to or self.new(x.width)

        def make(source: Source) -> _core.MoE:
            experts = [[_for_core(part, source) for part in mlp] for mlp in moe.mlps]
            by = moe.sigmoid
            sigmoid = _core.SigmoidRouting(_listed(by.bias), *by[1:]) if by else None
            spec = _core.MoESpec(
                experts, moe.used, moe.renormalise, _listed(moe.scales), moe.gating, sigmoid
            )
            return _core.MoE(spec, x.register, logits.register, out.register, add_to is not None)

        self.steps.append(make)
        return out

    def activate(self, gate: Value, gating: _core.Gating, up: Value | None = None) -> Value:
        """activation(gate) * up. It overwrites `up`, or `gate` if there is no `up`."""
        out, factor = up or gate, up.register if up else _core.NO_REGISTER
        self.steps.append(lambda _: _core.Activate(gate.register, factor, gating, out.register))
        return out

    def slice(self, x: Value, first: int, size: int, period: int) -> Value:
        out = self.new(x.width // period * size)
        self.steps.append(lambda _: _core.Slice(x.register, first, size, period, out.register))
        return out

    def add(self, x: Value, to: Value) -> Value:
        self.steps.append(lambda _: _core.ScaleAdd(x.register, 1, 1, to.register))
        return to

    def scale(self, x: Value, factor: Vector | float) -> Value:
        """In place. A `factor` that is a Vector holds one number."""

        def make(_: Source) -> _core.ScaleAdd:
            kept = _listed(factor)[0] if isinstance(factor, Vector) else factor
            return _core.ScaleAdd(x.register, kept, 0, x.register)

        self.steps.append(make)
        return x

    def gather(self, ins: Sequence[Value], columns: ArrayLike, out: Value | None = None) -> Value:
        """These columns of the inputs side by side. -1 gives a column of zeros."""
        flat, registers = np.ravel(columns), [x.register for x in ins]
        out = out or self.new(len(flat))
        self.steps.append(lambda _: _core.Gather(registers, flat.tolist(), out.register))
        return out

    def join(self, *ins: Value, out: Value | None = None) -> Value:
        return self.gather(ins, np.arange(sum(x.width for x in ins)), out)

    def clamp(self, x: Value, least: Vector, most: Vector) -> Value:
        """Each bound holds one number."""
        out = self.new(x.width)
        self.steps.append(
            lambda _: _core.Clamp(x.register, _listed(least)[0], _listed(most)[0], out.register)
        )
        return out

    def mean_of_streams(self, x: Value, streams: int) -> Value:
        out = self.new(x.width // streams)
        self.steps.append(lambda _: _core.MeanOfStreams(x.register, out.register))
        return out

    def spread_to_streams(
        self, x: Value, weights: Value, scale: float = 1, add_to: Value | None = None
    ) -> Value:
        out = add_to or self.new(x.width * weights.width)
        rest = (scale, out.register, add_to is not None)
        self.steps.append(lambda _: _core.SpreadToStreams(x.register, weights.register, *rest))
        return out

    def match_streams(self, a: Value, b: Value, streams: int) -> Value:
        out = self.new(streams)
        self.steps.append(lambda _: _core.MatchStreams(a.register, b.register, out.register))
        return out

    def embed_ngrams(self, ngrams: NGrams) -> Value:
        self.on_disk += ngrams.shards
        out = self.new(ngrams.heads * ngrams.shards[0].shape[1])

        def make(source: Source) -> _core.NGramEmbed:
            shards = [source.tensor(Linear(shard, is_precise=True)) for shard in ngrams.shards]
            spec = _core.NGramSpec(shards, *ngrams.read_hashing(), ngrams.end_token)
            return _core.NGramEmbed(spec, out.register)

        self.steps.append(make)
        return out

    def causal_conv(
        self, x: Value, weights: Vector, taps: int, dilation: int, add_to: Value
    ) -> None:
        """`weights` are [tap][channel]."""
        self.state_bytes += 4 * _core.CausalConvSpec(x.width, taps, dilation, []).state_floats

        def make(_: Source) -> _core.CausalConv:
            spec = _core.CausalConvSpec(x.width, taps, dilation, _listed(weights))
            return _core.CausalConv(spec, x.register, add_to.register)

        self.steps.append(make)

    def merge_rows(self, x: Value, rows: int) -> Value:
        out = self.new(x.width * rows)
        self.steps.append(lambda _: _core.Reshape(x.register, out.register))
        return out

    def pool(self, x: Value, mode: str) -> Value:
        """A row for each text: its first (cls), its last, or their mean."""
        out, pooling = self.new(x.width), _core.Pooling[mode.upper()]
        self.steps.append(lambda _: _core.Pool(x.register, pooling, out.register))
        return out

    def attend(
        self,
        heads: Heads,
        queries: Value,
        *keys_and_values: Value,
        sinks: Vector | None = None,
        cache: Cache | None = None,
        index: tuple[Value, Value, Vector] | None = None,
    ) -> Value:
        """With a `cache` and no keys and values, it reads those of an earlier layer. Latent heads
        have keys alone. `index` is an indexer's queries, its keys and their norm."""
        if cache is None:
            cache = Cache(len(self.program.caches), self.layer, heads)
            self.program.caches.append(cache)
        self.cache, out = cache, self.new(heads.queries * (heads.latent or heads.size))
        keys, values, *_ = [x.register for x in keys_and_values] + [_core.NO_REGISTER] * 2
        scale, rope, epsilon = heads.scale or heads.size**-0.5, heads.rope, self.program.epsilon

        def make(_: Source) -> _core.Attend:
            indexer, indexed = None, []
            if index:
                count, _size, _group, groups = heads.indexer
                indexer = _core.Indexer(count, groups, _listed(index[2]), epsilon)
                indexed = [index[0].register, index[1].register]
            spec = _core.AttentionSpec(
                *(heads.queries, scale, rope.frequencies, rope.scale, _listed(sinks)),
                *(heads.causal, rope.axes, heads.sees_whole_grids, *heads.query_growth),
                *(rope.short_frequencies, rope.short_context, indexer),
            )
            return _core.Attend(
                spec, cache.number, queries.register, keys, values, out.register, *indexed
            )

        self.steps.append(make)
        return out

    def gated_delta_net(
        self, shape: GatedDeltaNet, inputs: Sequence[Value], weights: tuple[Vector, Vector, Vector]
    ) -> Value:
        """`inputs` are the channels, a and b; `weights` the convolution, decay and decay bias."""
        self.state_bytes += 4 * _core.GatedDeltaNetSpec(*shape, [], [], []).state_floats
        out = self.new(shape.value_heads * shape.value_size)
        x, a, b = (value.register for value in inputs)

        def make(_: Source) -> _core.GatedDeltaNet:
            convolution, decay, bias = map(_listed, weights)
            spec = _core.GatedDeltaNetSpec(*shape, convolution, decay, bias)
            return _core.GatedDeltaNet(spec, x, a, b, out.register)

        self.steps.append(make)
        return out

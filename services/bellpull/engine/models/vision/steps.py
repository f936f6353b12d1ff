"""The steps of a vision tower, whose sizes are often not the multiples that the core takes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bellpull.engine.loading.weights.checkpoint import RUN_COLUMNS, Tensor
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Heads, Linear, Rope, Value, Vector
from bellpull.engine.models.program import Block, Program
from bellpull.engine.models.vision.tower import COLOURS

HEAD_UNIT = 16  # the core's heads and norms are multiples of this
COPIES = 3  # of the input and of the output, on their ways through Python and the window
NO_ROPE = Rope([])


def _padded(columns: ArrayLike, unit: int) -> NDArray[np.int64]:
    """For `gather`: these columns, and then zeros up to a multiple of `unit`."""
    flat = np.ravel(columns)
    return np.pad(flat, (0, -len(flat) % unit), constant_values=-1)


def axial_rope(head_size: int, theta: float, axes: tuple[int, int]) -> Rope:
    """Half of the pairs turn with each axis: 1 for a patch's row, and 2 for its column."""
    count = head_size // 4
    frequencies = (theta ** (-np.arange(count) / count)).tolist()
    return Rope(2 * frequencies, axes=(axes[0],) * count + (axes[1],) * count)


class TowerProgram(Program):
    """It knows how many patches a row of each register stands for."""

    patches_in_row: dict[int, int]

    @classmethod
    def of(cls, widths: Sequence[int], epsilon: float) -> "TowerProgram":
        program = cls(epsilon, [Value(*pair) for pair in enumerate(widths)], list(widths))
        program.patches_in_row = {}
        return program

    def graph(self, blocks: Sequence[Block], output: Value, patches: int) -> ModelGraph:
        """`blocks` are the entry, the layers and the exit. A tile has `patches` at most."""
        rows = (patches // self.patches_in_row.get(n, 1) for n in range(len(self.widths)))
        floats = sum(width * count for width, count in zip(self.widths, rows, strict=True))
        tokens = patches // self.patches_in_row.get(output.register, 1)
        floats += COPIES * (patches * blocks[0].input_width + tokens * output.width)
        return ModelGraph(
            *(self, blocks[0], list(blocks[1:-1]), blocks[-1], output, patches),
            is_encoder=True,
            settings=repr((self.epsilon, [cache.heads for cache in self.caches])),
            window_bytes=4 * floats,
        )


class TowerBlock(Block):
    def __init__(self, program: TowerProgram, layer: int = -1) -> None:
        super().__init__(program, layer)
        self._known = program.patches_in_row
        self._patches_in_row = 1

    def new(self, width: int) -> Value:
        value, patches = super().new(width), self._patches_in_row
        self._known[value.register] = min(patches, self._known.get(value.register, patches))
        return value

    def merge_rows(self, x: Value, rows: int) -> Value:
        """It is the last that the block does with whole patches."""
        self._patches_in_row = rows
        return super().merge_rows(x, rows)

    def zeros(self, like: Value, width: int, out: Value | None = None) -> Value:
        return self.gather([like], [-1] * width, out)

    def read_patches(self, patch_edge: int) -> Value:
        """Puts the position embeddings into the stream, and returns the whole input."""
        rows = self.input_embeddings(self.new(self.stream.width + COLOURS * patch_edge**2))
        self.gather([rows], range(self.stream.width), self.stream)
        return rows

    def pixel_columns(self, patch_edge: int) -> NDArray[np.int64]:
        """Where they are in the input, as [colour][y][x]."""
        return self.stream.width + np.arange(COLOURS * patch_edge**2).reshape(-1, *[patch_edge] * 2)

    def embed_patches(
        self, rows: Value, columns: ArrayLike, filters: Sequence[Tensor], bias: Vector | None
    ) -> None:
        """Adds a convolution to the stream, for each of `filters`. They take these columns."""
        pixels, shape = self.gather([rows], _padded(columns, RUN_COLUMNS)), np.size(columns)
        for tensor in filters:
            flat = replace(tensor, shape=(self.stream.width, shape)).padded()
            self.matmul(pixels, Linear(flat, bias, is_precise=True), self.stream)
            bias = None

    def matmul(self, x: Value, weights: Linear, add_to: Value | None = None) -> Value:
        if x.width % RUN_COLUMNS:
            x = self.gather([x], _padded(range(x.width), RUN_COLUMNS))
        return super().matmul(x, weights._replace(tensor=weights.tensor.padded()), add_to)

    def pad_heads(self, x: Value, size: int, order: ArrayLike | None = None) -> Value:
        """Zeros change no product of a query and a key. `order` is of the columns in a head."""
        if order is None and size % HEAD_UNIT == 0:
            return x
        own = _padded(range(size) if order is None else order, HEAD_UNIT)
        starts = np.arange(0, x.width, size)[:, None]
        return self.gather([x], np.where(own < 0, -1, starts + own))

    def norm_padded_heads(self, x: Value, weight: Vector, size: int) -> Value:
        """As an RMSNorm of `size` columns, though the zeros lower the mean of the squares."""
        zeros = -size % HEAD_UNIT
        share = size / (size + zeros)
        scaled = weight.then(lambda w: np.pad(w * share**0.5, (0, zeros)))
        return self.rms_norm(x, scaled, in_place=True, epsilon=self.program.epsilon * share)

    def attend_to_all(
        self, padded: Sequence[Value], size: int, rope: Rope = NO_ROPE, scale: float | None = None
    ) -> Value:
        """Takes the queries, keys and values from `pad_heads`, and returns heads of `size`."""
        held = size + -size % HEAD_UNIT
        counts = (padded[0].width // held, padded[1].width // held)
        heads = Heads(*counts, held, rope, scale=scale or size**-0.5, causal=False)
        # Nothing reads a layer's keys after it, so all layers share the first one's KV cache.
        out = self.attend(heads, *padded, cache=next(iter(self.program.caches), None))
        return out if held == size else self.slice(out, 0, size, held)

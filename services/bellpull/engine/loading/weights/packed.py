"""A matrix whose codes, scales and zeros lie apart. See engine_core/formats/packing.h."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import RUN_COLUMNS, Tensor
from bellpull.errors import SetupError

Q6_K_COLUMNS = 256


class Axis(NamedTuple):
    stride: int
    block: int = 1
    per_word: int = 1
    interleaved: bool = False


class Part(NamedTuple):
    tensor: Tensor
    element: str
    rows: Axis
    columns: Axis
    added_to_words: int = 0
    matrices: int = 1  # over 1 if it is a stack

    def for_core(self, matrix: int) -> _core.PackedPart:
        offset = self.tensor.offset + matrix % self.matrices * self.tensor.size // self.matrices
        axes = _core.PackedAxis(*self.rows), _core.PackedAxis(*self.columns)
        element = _core.PackedElement[self.element]
        return _core.PackedPart(
            self.tensor.file.handle, offset, element, *axes, self.added_to_words
        )


class Packing(NamedTuple):
    label: str  # for people
    shape: tuple[int, ...]
    codes: Part
    scales: Part
    zeros: Part | None = None
    is_symmetric: bool = True  # whether every zero is the middle code
    groups: Tensor | None = None  # the group of each column
    is_scattered: bool = False  # whether neighbouring columns may be in different groups

    @property
    def file_bytes(self) -> int:
        tensors = (self.codes.tensor, self.scales.tensor, self.zeros and self.zeros.tensor)
        return sum(tensor.size for tensor in (*tensors, self.groups) if tensor)

    def exact_type(self) -> str | None:
        """The type that takes the same integers and scales, if there is one."""
        group = self.scales.columns.block
        if self.is_scattered or (group % RUN_COLUMNS and not self.groups):
            return None
        if self.codes.element == "U4":
            # Less its zero, a code needs a fifth bit. Q4_1 would round each zero times its scale.
            return "Q4_0" if self.is_symmetric else "Q5_0"
        return "Q8_0" if self.codes.element in ("U8", "I8") and self.is_symmetric else None

    def rounded_type(self, columns: int) -> str:
        """The smallest type whose own rounding is slight beside the file's."""
        return "Q6_K" if self.codes.element == "U4" and columns % Q6_K_COLUMNS == 0 else "Q8_0"


@dataclass(frozen=True, kw_only=True)
class PackedTensor(Tensor):
    """Its `type` is the one that it is held as, and its `size` its share of the files."""

    packing: Packing
    stored_rows: range  # counted through the whole stack
    stored_columns: range
    is_transposed: bool = False

    @classmethod
    def of(cls, name: str, packing: Packing) -> "PackedTensor":
        codes, shape = packing.codes.tensor, packing.shape
        kind = packing.exact_type() or packing.rounded_type(shape[-1])
        return cls(
            *(name, codes.file, codes.offset, packing.file_bytes, kind, shape),
            packing=packing,
            stored_rows=range(packing.codes.matrices * shape[-2]),
            stored_columns=range(shape[-1]),
        )

    @property
    def stored_as(self) -> str:
        return self.packing.label

    @property
    def can_be_quantised(self) -> bool:
        return self.packing.codes.element != "U4"

    def _view(self, first: int, count: int, step: int) -> "PackedTensor":
        self._check_rows(first, count, step)
        part = slice(first, first + (count - 1) * step + 1, step)
        view = replace(
            self, size=self.size * count // self.row_count, shape=(count, self.shape[-1])
        )
        if self.is_transposed:
            return replace(view, stored_columns=self.stored_columns[part])
        return replace(view, stored_rows=self.stored_rows[part])

    def transposed(self) -> Tensor:
        if self.is_transposed:
            return super().transposed()
        kind = self.packing.rounded_type(self.row_count)
        return replace(self, type=kind, shape=(self.shape[-1], self.row_count), is_transposed=True)

    def unpacked_type(self, held_as: str) -> str:
        """What the core is to read it as. From F32, it rounds as it does for --quantize."""
        exact = None if self.is_transposed else self.packing.exact_type()
        return held_as if held_as in (exact, "Q6_K") else "F32"

    def for_core(self) -> _core.Packing:
        packing, rows, columns = self.packing, self.stored_rows, self.stored_columns
        matrix, first = divmod(rows[0], packing.shape[-2])
        if rows[-1] // packing.shape[-2] != matrix:
            raise SetupError(f"{self.path}: {self.name!r} is a stack, but must be one matrix")
        groups, count = packing.groups, packing.scales.tensor.elements // packing.shape[-2]
        return _core.Packing(
            packing.codes.for_core(matrix),
            packing.scales.for_core(matrix),
            packing.zeros.for_core(matrix) if packing.zeros else None,
            _core.ColumnGroups(groups.file.handle, groups.offset, count) if groups else None,
            _core.PackedSelection(first, rows.step),
            _core.PackedSelection(columns.start, columns.step),
            self.is_transposed,
        )

    def floats(self) -> NDArray[np.float32]:
        """As the file has them, however they are held."""
        if len(self.shape) > 2:
            return np.concatenate([matrix.floats() for matrix in self.cut(self.shape[-2])])
        data = _core.unpack(self.for_core(), self.row_count, self.shape[-1])
        return np.frombuffer(data, np.float32).copy()

"""What a model's files hold, whatever their format."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from bellpull import _core
from bellpull.engine.loading.settings import PoolingMode
from bellpull.errors import SetupError
from bellpull_schemas.cards import Infill

FLOAT_TYPES = ("F32", "F16", "BF16")
RUN_COLUMNS = 32  # the core's matrices have a multiple of this many


class WeightsFile:
    """Opened once, so that header and tensors agree even if the file is replaced meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.handle = _core.File(str(path))
        except RuntimeError as error:
            raise SetupError(f"cannot read the model: {error}") from None
        self.status = os.fstat(self.handle.fd)
        self.size = self.status.st_size

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes at the end of the file."""
        return os.pread(self.handle.fd, size, offset)


@dataclass(frozen=True)
class Tensor:
    """A tensor in a file, or a view of some of it. Views take a stack of matrices as one."""

    name: str
    file: WeightsFile
    offset: int
    size: int  # the bytes of its own elements
    type: str  # as GGUF and safetensors both spell it: F16, BF16, Q8_0...
    shape: tuple[int, ...]  # rows first
    # How many stored rows, and elements, lie between two of this view's rows, and columns.
    row_step: int = 1
    column_step: int = 1
    scales: "Tensor | None" = None
    factors: "Tensor | None" = None  # one F32 for each matrix of the stack, which multiplies it

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def stored_as(self) -> str:
        """The name of its form in the file, for people."""
        return self.type

    @property
    def can_be_quantised(self) -> bool:
        """Whether --quantize applies to it."""
        return self.type in FLOAT_TYPES

    def _check_rows(self, first: int, count: int, step: int) -> None:
        if first < 0 or count < 1 or first + (count - 1) * step >= self.row_count:
            raise SetupError(f"{self.path}: {self.name!r} has too few rows, {self.row_count}")

    def _view(self, first: int, count: int, step: int) -> "Tensor":
        self._check_rows(first, count, step)
        row_bytes = self.size // self.row_count
        unit = row_bytes if self.column_step == 1 else self.size // self.elements
        return replace(
            self,
            offset=self.offset + first * self.row_step * unit,
            size=count * row_bytes,
            shape=(count, self.shape[-1]),
            row_step=self.row_step * step,
            scales=self.scales and self.scales._view(first, count, step),
            factors=self._factor_of_row(first),
        )

    def _factor_of_row(self, row: int) -> "Tensor | None":
        if self.factors is None:
            return None
        matrix = row * self.factors.elements // self.row_count
        return replace(self.factors, offset=self.factors.offset + 4 * matrix, size=4, shape=(1,))

    def rows(self, first: int, count: int) -> "Tensor":
        return self._view(first, count, 1)

    def every_other(self, first: int) -> "Tensor":
        return self._view(first, (self.row_count - first + 1) // 2, 2)

    def cut(self, rows: int) -> list["Tensor"]:
        """Into matrices of `rows` rows, for a tensor that stacks several."""
        return [self.rows(first, rows) for first in range(0, self.row_count, rows)]

    def transposed(self) -> "Tensor":
        columns = self.shape[-1]
        if self.type not in FLOAT_TYPES or self.column_step != 1:
            return DerivedTensor.of(self, (columns, self.row_count), is_transposed=True)
        return replace(
            self, shape=(columns, self.row_count), row_step=1, column_step=columns * self.row_step
        )

    def padded(self) -> "Tensor":
        """With columns of zeros after its own, up to the next count that the core takes."""
        if not (missing := -self.shape[-1] % RUN_COLUMNS):
            return self
        return DerivedTensor.of(self, (self.row_count, self.shape[-1] + missing))

    def _stored(self) -> NDArray[np.uint8]:
        """The stored bytes, with one row of the array for each row of the tensor."""
        rows = self.row_count
        row_bytes = self.size // rows
        unit = row_bytes if self.column_step == 1 else self.size // self.elements
        shape = (rows, row_bytes // unit, unit)
        strides = (self.row_step * unit, self.column_step * unit, 1)
        span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        data = self.file.read(self.offset, span)
        return np.ndarray(shape, np.uint8, data, strides=strides).copy().reshape(rows, -1)

    def floats(self) -> NDArray[np.float32]:
        """All elements, as a flat array."""
        data = self._stored()
        if self.scales:
            # As in GGUF: a scale, then bytes that hold columns 16 apart instead of neighbours.
            codes = np.stack([data & 15, data >> 4], axis=-1).reshape(-1, 32)
            scales = self.scales._stored().reshape(-1, 1)
            data = np.hstack([scales, codes[:, :16] | codes[:, 16:] << 4])
        try:
            values = dequantize(data, GGMLQuantizationType[self.type])
        except (KeyError, NotImplementedError):
            raise unsupported_type(self) from None
        if self.factors:
            values = values.reshape(self.factors.elements, -1) * self.factors.floats()[:, None]
        return np.asarray(values, np.float32).ravel()


@dataclass(frozen=True, kw_only=True)
class DerivedTensor(Tensor):
    """Made from another as it is read: padded, or transposed where its bytes cannot be."""

    inner: Tensor
    is_transposed: bool

    @classmethod
    def of(cls, inner: Tensor, shape: tuple[int, int], is_transposed: bool = False) -> Tensor:
        kind = inner.type if inner.type in FLOAT_TYPES and not is_transposed else "Q8_0"
        place = (inner.name, inner.file, inner.offset, inner.size)
        return cls(*place, kind, shape, inner=inner, is_transposed=is_transposed)

    @property
    def stored_as(self) -> str:
        return self.inner.stored_as

    def _view(self, first: int, count: int, step: int) -> Tensor:
        if self.is_transposed:
            raise SetupError(f"{self.path}: {self.name!r} is {self.stored_as}, but must be floats")
        return self.inner._view(first, count, step).padded()

    def transposed(self) -> Tensor:
        return DerivedTensor.of(self, (self.shape[-1], self.row_count), is_transposed=True)

    def floats(self) -> NDArray[np.float32]:
        own = self.inner.floats().reshape(self.inner.row_count, -1)
        if self.is_transposed:
            return own.T.ravel()
        return np.pad(own, [(0, 0), (0, self.shape[-1] - own.shape[1])]).ravel()


def mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """MXFP4 as safetensors stores it: 16 bytes for each 32 weights, and their scales apart."""
    if (blocks.type, scales.type) != ("U8", "U8") or blocks.shape != (*scales.shape, 16):
        raise SetupError(
            f"{blocks.path}: {blocks.name!r} and {scales.name!r} are not MXFP4 blocks and their "
            "scales; download the model again"
        )
    shape = (*scales.shape[:-1], 32 * math.prod(scales.shape[-1:]))
    name = blocks.name.removesuffix("_blocks")
    return replace(blocks, name=name, type="MXFP4", shape=shape, scales=scales)


def unsupported_type(tensor: Tensor) -> SetupError:
    return SetupError(
        f"{tensor.path}: {tensor.name!r} is {tensor.type}, which is not supported; "
        "use a file with floats or with one of GGUF's usual quantisations, such as Q4_K_M"
    )


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: str  # in the format of tokenizer.json
    chat_template: str | None
    bos_token: str
    eos_token: str
    eos_tokens: frozenset[int]
    suppressed_tokens: frozenset[int] = frozenset()  # never sampled
    # These are described in ModelCard.
    sampling: dict[str, float | str] = field(default_factory=dict)
    tool_use_template: str | None = None
    special_tokens: dict[str, str | list[str]] = field(default_factory=dict)
    infill: Infill | None = None


@dataclass(frozen=True)
class PoolingSettings:
    """How a text's rows become one vector, or with "rank" a pair's rows one score."""

    mode: PoolingMode
    longest: int | None = None  # in tokens, if the model was trained on less than its context
    # These are described in bellpull_schemas.cards.Vectors.
    normalises: bool = True
    has_sigmoid: bool = False
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: Literal["gguf", "safetensors"]
    architecture: str
    config: dict[str, Any]  # config.json, or all of a GGUF file's metadata
    tensors: dict[str, Tensor]
    pooling: PoolingSettings | None = None


def explain_foreign_file(path: Path, start: bytes, expected: str) -> SetupError:
    """For a file that does not begin as its format must."""
    text = start.lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return SetupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html")):
        return SetupError(
            f"{path} is an HTML page; download the file itself, not the page about it"
        )
    if not start:
        return SetupError(f"{path} is empty; download it again")
    return SetupError(
        f"{path} is not a {expected} file; -m takes a GGUF file, a folder or a hub id"
    )


def corrupt(path: Path, fault: object) -> SetupError:
    return SetupError(f"{path} is corrupt: {fault}; download it again")


def cut_short(file: WeightsFile, needed: int) -> SetupError:
    return SetupError(
        f"{file.path} is cut short or corrupt: it has {file.size} bytes, "
        f"but needs at least {needed}; download it again"
    )


def check_places(file: WeightsFile, tensors: Iterable[Tensor]) -> None:
    """Checks that a file's tensors neither overlap nor pass its end."""
    path, end = file.path, 0
    for tensor in sorted(tensors, key=lambda t: (t.offset, t.size)):
        if tensor.offset < end:
            raise corrupt(path, f"{tensor.name!r} overlaps another tensor")
        end = tensor.offset + tensor.size
    if end > file.size:
        raise cut_short(file, end)

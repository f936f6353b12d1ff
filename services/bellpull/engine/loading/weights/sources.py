"""Tells the core where a matrix lies in its file, and how to decode it."""

from functools import cache
from typing import Any

import numpy as np
from gguf import quants

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import (
    FLOAT_TYPES,
    DerivedTensor,
    Tensor,
    unsupported_type,
)
from bellpull.engine.loading.weights.packed import PackedTensor


@cache
def _codebook(kind: str) -> _core.Codebook | None:
    """For types whose codes are not evenly spaced. See engine_core/formats/grid_blocks.h."""
    reference: Any = getattr(quants, "IQ4_NL" if kind == "IQ4_XS" else kind, None)
    if hasattr(reference, "kvalues"):
        return _core.Codebook(list(reference.kvalues), b"")
    if reference is None or reference.grid_hex is None:
        return None
    reference.init_grid()
    codes = np.searchsorted(reference.grid_map, reference.grid).astype(np.uint8)
    if (codes := codes.reshape(reference.grid_shape)).shape[1] == 8:
        codes = codes[:, :4] | codes[:, 4:] << 4
    values = np.resize(reference.grid_map, 8)
    if shift := getattr(reference, "delta", None):
        levels = np.concatenate([values + shift, values - shift]) / shift
    else:
        levels = np.concatenate([values, -values])
    return _core.Codebook(levels.astype(int).tolist(), codes.tobytes())


def check_type(tensor: Tensor) -> None:
    if isinstance(tensor, DerivedTensor):
        check_type(tensor.inner)
    if tensor.type not in _core.TensorType.__members__:
        raise unsupported_type(tensor)


def core_source(tensor: Tensor, held_as: str, paired_rows: int = 0) -> _core.TensorSource:
    def read_as(kind: str, **how: Any) -> _core.TensorSource:
        return _core.TensorSource(
            *(tensor.file.handle, tensor.offset, _core.TensorType[kind], tensor.row_count),
            *(tensor.shape[-1], _core.TensorType[held_as], paired_rows),
            **how,
        )

    if isinstance(tensor, PackedTensor):
        return read_as(tensor.unpacked_type(held_as), packing=tensor.for_core())
    if isinstance(tensor, DerivedTensor):
        is_stored = type(tensor.inner) is Tensor or tensor.inner.type in FLOAT_TYPES
        own = tensor.inner.type if is_stored else "F32"
        kind = "F32" if tensor.is_transposed else own
        inner = core_source(tensor.inner, own)
        return read_as(kind, inner=inner, transposes_inner=tensor.is_transposed)
    return _core.TensorSource(
        tensor.file.handle,
        tensor.offset,
        _core.TensorType[tensor.type],
        tensor.row_count,
        tensor.shape[-1],
        _core.TensorType[held_as],
        paired_rows,
        tensor.row_step,
        tensor.column_step,
        tensor.scales.file.handle if tensor.scales else None,
        tensor.scales.offset if tensor.scales else 0,
        _codebook(tensor.type),
        tensor.factors.floats().item() if tensor.factors else 1.0,
    )

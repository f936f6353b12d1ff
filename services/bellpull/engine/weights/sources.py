"""How a matrix reaches the core, and what it weighs there."""

from functools import cache
from typing import Any

import numpy as np
from gguf import quants

from bellpull import _core
from bellpull.engine.weights.checkpoint import FLOAT_TYPES as FLOAT_TYPES
from bellpull.engine.weights.checkpoint import Tensor, unsupported_type


def check_type(tensor: Tensor) -> None:
    if tensor.type not in _core.TensorType.__members__:
        raise unsupported_type(tensor)


def held_bytes(tensor: Tensor, held_as: str) -> int:
    return _core.held_bytes(_core.TensorType[held_as], tensor.row_count, tensor.shape[-1])


@cache
def _codebook(kind: str) -> _core.Codebook | None:
    """In the terms of engine_core/formats/grid_blocks.h."""
    reference: Any = getattr(quants, "IQ4_NL" if kind == "IQ4_XS" else kind, None)
    if hasattr(reference, "kvalues"):
        return _core.Codebook(reference.kvalues, b"")
    if reference is None or reference.grid_hex is None:
        return None
    reference.init_grid()
    codes = np.searchsorted(reference.grid_map, reference.grid).astype(np.uint8)
    values = np.resize(reference.grid_map, 8)
    if hasattr(reference, "delta"):
        levels = np.concatenate([values + reference.delta, values - reference.delta])
        levels /= reference.delta
    else:
        levels = np.concatenate([values, -values])
    return _core.Codebook(levels.astype(int).tolist(), codes.tobytes())


def core_source(tensor: Tensor, held_as: str, paired_rows: int = 0) -> _core.TensorSource:
    return _core.TensorSource(
        str(tensor.path),
        tensor.offset,
        _core.TensorType[tensor.type],
        tensor.row_count,
        tensor.shape[-1],
        _core.TensorType[held_as],
        paired_rows,
        tensor.row_step,
        tensor.column_step,
        str(tensor.scales.path) if tensor.scales else "",
        tensor.scales.offset if tensor.scales else 0,
        _codebook(tensor.type),
    )

"""How a matrix reaches the core."""

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import FLOAT_TYPES as FLOAT_TYPES
from bellpull.engine.loading.weights.checkpoint import Tensor, unsupported_type
from bellpull.engine.loading.weights.codebooks import codebook_of


def check_type(tensor: Tensor) -> None:
    if tensor.type not in _core.TensorType.__members__:
        raise unsupported_type(tensor)


def core_source(tensor: Tensor, held_as: str, paired_rows: int = 0) -> _core.TensorSource:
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
        codebook_of(tensor.type),
    )

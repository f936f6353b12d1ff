"""How a matrix reaches the core, and what it weighs there."""

from bellpull import _core
from bellpull.engine.weights.checkpoint import Tensor
from bellpull.errors import SetupError

FLOAT_TYPES = ("F32", "F16", "BF16")
# Bytes per 32 weights, once repacked.
_HELD_BYTES = {
    **{"F32": 128, "F16": 64, "BF16": 64, "Q8_0": 34},
    **{"Q6_K": 26.25, "Q5_0": 22, "Q4_K": 18.5, "Q4_0": 18},
}


def check_type(tensor: Tensor) -> None:
    if tensor.type not in _HELD_BYTES:
        raise SetupError(
            f"{tensor.path}: {tensor.name} is {tensor.type}, which is not supported; "
            "use a Q4_K_M, Q4_0, Q8_0, F16, BF16 or F32 file"
        )


def held_bytes(tensor: Tensor, held_as: str) -> float:
    return tensor.elements / 32 * _HELD_BYTES[held_as]


def core_source(tensor: Tensor, held_as: str, paired_rows: int = 0) -> _core.TensorSource:
    stored, held = _core.TensorType[tensor.type], _core.TensorType[held_as]
    rows, columns = tensor.shape
    return _core.TensorSource(
        str(tensor.path), tensor.offset, stored, rows, columns, held, paired_rows
    )

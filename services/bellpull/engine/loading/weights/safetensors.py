"""Reads the header of a safetensors file.

The safetensors package does not tell where a tensor lies, and the core reads the files itself, so
the header is parsed here.
"""

import math
from typing import Annotated, Any

import msgspec

from bellpull.engine.loading.weights.checkpoint import (
    Tensor,
    WeightsFile,
    check_places,
    corrupt,
    cut_short,
    explain_foreign_file,
)

MAX_HEADER_BYTES = 100 << 20  # the format's own limit
_ELEMENT_BYTES = {
    **{"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1},
    **{"I64": 8, "I32": 4, "I8": 1, "U8": 1},
}

Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[Size, Size]


def read_tensors(file: WeightsFile) -> dict[str, Tensor]:
    start = file.read(0, 256)
    base = 8 + int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or base > MAX_HEADER_BYTES:
        raise explain_foreign_file(file.path, start, "safetensors")
    if base > file.size:
        raise cut_short(file, base)
    try:
        header = msgspec.json.decode(file.read(8, base - 8), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise corrupt(file.path, error) from None
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        width = _ELEMENT_BYTES.get(entry.dtype)
        if end < begin or (width and end - begin != width * math.prod(entry.shape)):
            raise corrupt(file.path, f"{name!r} has the wrong size")
        kind = entry.dtype if width else f"{entry.dtype!r} in safetensors"
        tensors[name] = Tensor(name, file, base + begin, end - begin, kind, entry.shape)
    check_places(file, tensors.values())
    return tensors

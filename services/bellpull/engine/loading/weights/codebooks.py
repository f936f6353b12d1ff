"""The tables of types whose codes are not evenly spaced, taken from the gguf package."""

from typing import Any, NamedTuple

import numpy as np
from gguf import quants


class Codebook(NamedTuple):
    """In the terms of engine_core/formats/grid_blocks.h."""

    levels: list[int]
    grid: bytes = b""


def codebook_of(kind: str) -> Codebook | None:
    reference: Any = getattr(quants, "IQ4_NL" if kind == "IQ4_XS" else kind, None)
    if hasattr(reference, "kvalues"):
        return Codebook(list(reference.kvalues))
    if reference is None or reference.grid_hex is None:
        return None
    reference.init_grid()
    codes = np.searchsorted(reference.grid_map, reference.grid).astype(np.uint8)
    values = np.resize(reference.grid_map, 8)
    if shift := getattr(reference, "delta", None):
        levels = np.concatenate([values + shift, values - shift]) / shift
    else:
        levels = np.concatenate([values, -values])
    return Codebook(levels.astype(int).tolist(), codes.tobytes())

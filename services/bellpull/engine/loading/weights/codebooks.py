"""The tables of types whose codes are not evenly spaced, taken from the gguf package."""

from functools import cache
from typing import Any

import numpy as np
from gguf import quants

from bellpull import _core


@cache
def codebook_of(kind: str) -> _core.Codebook | None:
    """Levels and a grid, as engine_core/formats/grid_blocks.h describes them."""
    reference: Any = getattr(quants, "IQ4_NL" if kind == "IQ4_XS" else kind, None)
    if hasattr(reference, "kvalues"):
        return _core.Codebook(list(reference.kvalues), b"")
    if reference is None or reference.grid_hex is None:
        return None
    reference.init_grid()
    codes = np.searchsorted(reference.grid_map, reference.grid).astype(np.uint8)
    values = np.resize(reference.grid_map, 8)
    if shift := getattr(reference, "delta", None):
        levels = np.concatenate([values + shift, values - shift]) / shift
    else:
        levels = np.concatenate([values, -values])
    return _core.Codebook(levels.astype(int).tolist(), codes.tobytes())

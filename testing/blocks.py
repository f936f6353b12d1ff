"""Matrices of any GGUF type. The gguf package cannot make most, so their blocks are random."""

import gguf
import numpy as np

from bellpull.engine.loading.weights.checkpoint import Tensor, WeightsFile


def _is_readable(kind):
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), "u1"), kind)
    except NotImplementedError:
        return False
    return True


ALL_TYPES = [kind.name for kind in gguf.GGMLQuantizationType if _is_readable(kind)]
# Where a block's 16-bit factors lie, if not at its start.
_FACTORS = {"Q2_K": [-4, -2], "Q3_K": [-2], "Q6_K": [-2], "Q4_K": [0, 2], "Q5_K": [0, 2]}
# A minimum's factor, as a multiple of the scale's, that centres the weights.
_CENTRES = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def _set_factors(blocks, name, factors):
    if name == "NVFP4":
        return
    if name == "IQ1_M":
        bits = factors.astype("<f2").view("<u2")
        for i in range(4):
            blocks[:, 49 + 2 * i] = blocks[:, 49 + 2 * i] & 15 | (bits >> 4 * i & 15) << 4
        return
    for at, multiple in zip(_FACTORS.get(name, [0]), [1, _CENTRES.get(name)], strict=False):
        blocks[:, [at, at + 1]] = (factors * multiple).astype("<f2")[:, None].view("u1")


def encode(weights: np.ndarray, name: str, random: np.random.Generator) -> np.ndarray:
    """The weights in a type, or random ones of the same shape and about the same spread."""
    kind = gguf.GGMLQuantizationType[name]
    try:
        return gguf.quantize(weights, kind)
    except NotImplementedError:
        pass
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (weights.size // size, block_bytes), "u1")
    if name == "NVFP4":
        blocks[:, :4] = random.integers(0, 24, (len(blocks), 4))
    factors = random.uniform(0.5, 1.5, len(blocks))
    _set_factors(blocks, name, factors)
    _set_factors(blocks, name, factors * weights.std() / gguf.dequantize(blocks, kind).std())
    return blocks.reshape(len(weights), -1)


def write_tensor(path, data, name, shape):
    """Away from the file's start, as in a model."""
    path.write_bytes(b"head" + data.tobytes())
    return Tensor(path.name, WeightsFile(path), 4, data.nbytes, name, shape)


def write_matrix(path, name, rows, columns):
    """Returns its Tensor, and its weights as the gguf package reads them."""
    random = np.random.default_rng(0)
    data = encode(random.normal(0, 0.05, (rows, columns)).astype("f4"), name, random)
    weights = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    return write_tensor(path, data, name, (rows, columns)), weights


def whole_rows(count, columns):
    """Activations that 8 bits hold exactly, outliers and all."""
    random = np.random.default_rng(1)
    rows = random.integers(-63, 64, (count, columns)).astype("f4")
    rows.reshape(count, -1, 32)[..., 11:21] = [0, 127] * 5  # keeps each block's scale at 1
    rows[:, 10::32] = rows[:, 21::32] = 0
    for row in rows:
        row[random.choice(columns // 2, 4, replace=False) * 2 + 1] = [900, -3000, 700, -500]
    return rows

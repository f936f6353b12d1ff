"""Finds the matrices of an FP8, AWQ, GPTQ or compressed-tensors folder, from its headers alone."""

import math
import re
from collections.abc import Collection

from bellpull.engine.loading.weights.checkpoint import FLOAT_TYPES, RUN_COLUMNS, Checkpoint, Tensor
from bellpull.engine.loading.weights.packed import Axis, PackedTensor, Packing, Part
from bellpull.engine.loading.weights.quantisation import (
    Awq,
    CompressedTensors,
    CompressedWeights,
    Fp8,
    Gptq,
    Quantisation,
    read_quantisation,
)
from bellpull.errors import SetupError

WORD_BITS = 32
_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_SCALE_TYPES = (*FLOAT_TYPES, "F8_E8M0")
_PACKED_SUFFIXES = (".qweight", ".weight_packed")
# These are for rounding activations and the KV cache, which Bellpull does in its own way.
_UNUSED = re.compile(r"(\.(input|output|[qkv]|kv|prob)|[._]activation)_(scale|zero_point)$")


class _Parts:
    """The tensors that belong to one matrix. It notes in `used` those that are asked for."""

    def __init__(self, codes: Tensor, tensors: dict[str, Tensor], used: set[str]) -> None:
        self.codes, self._tensors, self._used = codes, tensors, used
        self.module = codes.name.rpartition(".")[0]
        used.add(codes.name)

    def misfit(self, fault: str) -> SetupError:
        return SetupError(
            f"{self.codes.path}: {self.codes.name!r} does not fit config.json's "
            f"quantization_config: {fault}; download the model again, or use a GGUF file"
        )

    def find(self, *names: str) -> Tensor | None:
        self._used.update(names)
        return next((self._tensors[name] for name in names if name in self._tensors), None)

    def need(self, *names: str) -> Tensor:
        if tensor := self.find(*names):
            return tensor
        raise self.misfit(f"there is no {names[0]!r}")

    def check(self, tensor: Tensor, types: Collection[str], *shape: int | None) -> Tensor:
        fits = len(shape) == len(tensor.shape) and all(
            found > 0 and wanted in (None, found)
            for wanted, found in zip(shape, tensor.shape, strict=True)
        )
        if not fits or tensor.type not in types:
            raise self.misfit(f"{tensor.name!r} is {tensor.type} of the shape {tensor.shape}")
        return tensor

    def block(self, length: int, count: int, stated: int | None) -> int:
        """How many rows or columns share each of `count` scales. The last may have fewer."""
        if stated and stated > 0 and math.ceil(length / stated) == count:
            return stated
        if length % count:
            raise self.misfit(f"it has {count} scales for {length} rows or columns")
        return length // count


def _grid(parts: _Parts, scales: Tensor, shape: tuple[int, ...], block: tuple[int, int]) -> Part:
    """Scales in the order of the weights: one in all, or one for each row, group or block."""
    *stack, rows, columns = shape
    if scales.elements == 1:
        stack, grid = [], (1, 1)
    elif len(scales.shape) == len(stack) + 1:
        grid = (parts.check(scales, _SCALE_TYPES, *stack, None).shape[-1], 1)
    elif scales.shape == tuple(stack):
        grid = (1, 1)
    else:
        *_, down, across = parts.check(scales, _SCALE_TYPES, *stack, None, None).shape
        grid = (down, across)
    parts.check(scales, _SCALE_TYPES, *scales.shape)
    return Part(
        scales,
        scales.type,
        Axis(grid[1], parts.block(rows, grid[0], block[0])),
        Axis(1, parts.block(columns, grid[1], block[1])),
        matrices=math.prod(stack),
    )


def _bytes(parts: _Parts, block: tuple[int, int] | None) -> Packing:
    """A byte for each weight, in the usual order."""
    codes, name = parts.codes, parts.codes.name
    parts.check(codes, (*_FP8_TYPES, "I8"), *[None] * max(2, len(codes.shape)))
    # A table that is saved in shards has one scale for them all.
    whole = re.sub(r"\.shard_\d+\.weight$", ".weight", name)
    scales = parts.need(f"{name}_scale_inv", f"{name}_scale", f"{whole}_scale")
    matrices = math.prod(codes.shape[:-2])
    return Packing(
        "INT8" if codes.type == "I8" else "FP8",
        codes.shape,
        Part(codes, codes.type, Axis(codes.shape[-1]), Axis(1), matrices=matrices),
        _grid(parts, scales, codes.shape, block or (0, 0)),
    )


def _with_groups(parts: _Parts, packing: Packing, groups: Tensor, is_scattered: bool) -> Packing:
    def by_group(part: Part) -> Part:
        return part._replace(columns=part.columns._replace(block=1))

    return packing._replace(
        scales=by_group(packing.scales),
        zeros=packing.zeros and by_group(packing.zeros),
        groups=parts.check(groups, ["I32"], packing.shape[-1]),
        is_scattered=is_scattered or packing.scales.columns.block % RUN_COLUMNS > 0,
    )


def _compressed_words(parts: _Parts, bits: int, block: tuple[int, int]) -> Packing:
    rows, words = parts.check(parts.codes, ["I32"], None, None).shape
    shape = (rows, words * WORD_BITS // bits)
    parts.find(f"{parts.module}.weight_shape")  # the model's configuration gives it too
    return Packing(
        f"INT{bits}",
        shape,
        Part(parts.codes, f"U{bits}", Axis(shape[1]), Axis(1)),
        _grid(parts, parts.need(f"{parts.module}.weight_scale"), shape, block),
    )


def _compressed_zeros(parts: _Parts, packing: Packing, bits: int) -> Part:
    zeros, scales = parts.need(f"{parts.module}.weight_zero_point"), packing.scales
    if zeros.type != "I32":
        parts.check(zeros, ["I8"], *scales.tensor.shape)
        return scales._replace(tensor=zeros, element="I8")
    rows, groups = parts.check(scales.tensor, _SCALE_TYPES, packing.shape[0], None).shape
    per_word = WORD_BITS // bits
    parts.check(zeros, ["I32"], math.ceil(rows / per_word), groups)
    down = Axis(groups * per_word, per_word=per_word)
    return Part(zeros, f"U{bits}", down, Axis(per_word, scales.columns.block))


def _compressed(parts: _Parts, weights: CompressedWeights) -> Packing:
    block = weights.block_structure or (1, weights.group_size or 0)
    if parts.codes.name.endswith(".weight_packed"):
        packing = _compressed_words(parts, weights.num_bits, block)
    else:
        packing = _bytes(parts, block)
    parts.find(f"{parts.module}.weight_zero_point")  # old versions saved symmetric ones too
    if not weights.symmetric:
        zeros = _compressed_zeros(parts, packing, weights.num_bits)
        packing = packing._replace(zeros=zeros, is_symmetric=False)
    if groups := parts.find(f"{parts.module}.weight_g_idx"):
        parts.check(packing.scales.tensor, _SCALE_TYPES, packing.shape[0], None)
        return _with_groups(parts, packing, groups, is_scattered=True)
    return packing


def _awq(parts: _Parts, config: Awq) -> Packing:
    """Stored transposed, with eight rows to a word."""
    columns, words = parts.check(parts.codes, ["I32"], None, None).shape
    rows = 8 * words
    scales = parts.check(parts.need(f"{parts.module}.scales"), FLOAT_TYPES, None, rows)
    zeros = parts.check(parts.need(f"{parts.module}.qzeros"), ["I32"], scales.shape[0], words)
    in_words = Axis(8, per_word=8, interleaved=True)
    by_group = Axis(rows, parts.block(columns, scales.shape[0], config.group_size))
    return Packing(
        "AWQ4",
        (rows, columns),
        Part(parts.codes, "U4", in_words, Axis(rows)),
        Part(scales, scales.type, Axis(1), by_group),
        Part(zeros, "U4", in_words, by_group),
        is_symmetric=False,
    )


def _gptq(parts: _Parts, config: Gptq) -> Packing:
    """Stored transposed. A word of codes has several columns, and a word of zeros several rows."""
    words, rows = parts.check(parts.codes, ["I32"], None, None).shape
    scales = parts.check(parts.need(f"{parts.module}.scales"), FLOAT_TYPES, None, rows)
    zeros = parts.need(f"{parts.module}.qzeros")
    bits = 8 if zeros.shape[-1:] == (rows // 4,) else 4  # it may differ from matrix to matrix
    per_word = WORD_BITS // bits
    zero_words = math.ceil(rows / per_word)
    parts.check(zeros, ["I32"], scales.shape[0], zero_words)
    columns, element = words * per_word, f"U{bits}"
    group = parts.block(columns, scales.shape[0], config.group_size)
    is_first_format = (config.checkpoint_format or config.format) == "gptq"
    ones = 0xFFFFFFFF // ((1 << bits) - 1) if is_first_format else 0
    packing = Packing(
        f"GPTQ{bits}",
        (rows, columns),
        Part(parts.codes, element, Axis(per_word), Axis(rows * per_word, per_word=per_word)),
        Part(scales, scales.type, Axis(1), Axis(rows, group)),
        Part(zeros, element, Axis(1), Axis(zero_words * per_word, group), ones),
        is_symmetric=config.sym,
    )
    if groups := parts.find(f"{parts.module}.g_idx"):
        is_scattered = config.desc_act and not config.static_groups and scales.shape[0] > 1
        return _with_groups(parts, packing, groups, is_scattered)
    return packing


def _holds_codes(tensor: Tensor, config: Quantisation) -> bool:
    if isinstance(config, Awq | Gptq):
        return tensor.name.endswith(".qweight")
    if isinstance(config, CompressedTensors):
        is_int8 = tensor.type == "I8" and tensor.name.endswith(".weight")
        if is_int8 or tensor.name.endswith(".weight_packed"):
            return True
    return tensor.type in _FP8_TYPES and not tensor.name.endswith(("_zero_point", "_scale"))


def _packing(parts: _Parts, config: Quantisation) -> Packing:
    match config:
        case Fp8():
            return _bytes(parts, config.weight_block_size)
        case Awq():
            return _awq(parts, config)
        case Gptq():
            return _gptq(parts, config)
        case CompressedTensors():
            return _compressed(parts, config.weights_of(parts.module))


def tensors_of(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Each quantised matrix is one tensor, under the name that it had before it was quantised."""
    tensors = checkpoint.tensors
    if (config := read_quantisation(checkpoint.path, checkpoint.config)) is None:
        if packed := next((name for name in tensors if name.endswith(_PACKED_SUFFIXES)), None):
            raise SetupError(
                f"{checkpoint.path} has the quantised tensor {packed!r}, but its config.json has "
                "no quantization_config; add one, with `quant_method` and the settings in "
                "quantize_config.json or quant_config.json"
            )
        return tensors
    used = set(filter(_UNUSED.search, tensors))
    matrices: dict[str, Tensor] = {}
    for stored in tensors.values():
        if stored.name not in used and _holds_codes(stored, config):
            name = re.sub(r"\.(qweight|weight_packed)$", ".weight", stored.name)
            matrices[name] = PackedTensor.of(name, _packing(_Parts(stored, tensors, used), config))
    return {name: tensor for name, tensor in tensors.items() if name not in used} | matrices

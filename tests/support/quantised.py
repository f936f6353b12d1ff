"""Folders in FP8, AWQ, GPTQ and compressed-tensors, with the weights that they stand for.

A scheme turns a matrix into its tensors, by suffix, and into those weights. They come from
transformers for FP8, and from the compressed-tensors package for its own formats and for AWQ.
No small package reads GPTQ, so `test_folders.py` holds this file's to llama.cpp's converter.
"""

import json
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from compressed_tensors import quantization as q
from compressed_tensors.compressors import NaiveQuantizationCompressor, PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

FP8_MAX = 448


class Scheme(NamedTuple):
    config: dict
    quantise: Callable
    takes_stacks: bool = False


def _blocks(matrix, height, width):
    """As [..., block row, row, block column, column], with zeros past the edges."""
    padded = torch.nn.functional.pad(
        matrix, (0, -matrix.shape[-1] % width, 0, -matrix.shape[-2] % height)
    )
    return padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height))


def _fp8(matrix, block, scale_type, suffix):
    *stack, rows, columns = matrix.shape
    blocks = _blocks(matrix, *block or (rows, columns))
    scales = blocks.abs().amax((-3, -1)) / FP8_MAX
    if scale_type == torch.float8_e8m0fnu:
        scales = scales.log2().ceil().exp2()
    scales = scales.to(scale_type)
    codes = (blocks / scales.float()[..., None, :, None]).clamp(-FP8_MAX, FP8_MAX)
    codes = codes.flatten(-2).flatten(-3, -2).to(torch.float8_e4m3fn)
    weights = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    stored = {"": codes[..., :rows, :columns], suffix: scales if block else scales.reshape(stack)}
    return stored, weights[..., :rows, :columns]


def fp8(block, scale_type=torch.float32, suffix="_scale_inv"):
    config = {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": "dynamic"}
    return Scheme(config, partial(_fp8, block=block, scale_type=scale_type, suffix=suffix), True)


def _words(values, bits, order=None):
    """Along the last dimension, with the first in the lowest bits."""
    fields = values.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def _integers(matrix, bits, groups, symmetric):
    """Codes, scales and zeros, by rounding to the nearest. `groups` has each column's."""
    members = [matrix[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([end(m, 1) for m in members], 1) for end in (torch.amin, torch.amax))
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    top = 2**bits - 1
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(0, top)
    return ((matrix / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top), scales, zeros


def _awq(matrix, group_size):
    groups = torch.arange(matrix.shape[1]) // group_size
    codes, scales, zeros = _integers(matrix, 4, groups, symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    stored = {".qweight": _words(codes.T, 4, order), ".qzeros": _words(zeros.T, 4, order)}
    stored[".scales"] = scales.T
    converted = AutoAWQConverter(group_size=group_size).process(
        {f"m{suffix}": tensor for suffix, tensor in stored.items()}
    )
    state = {name.removeprefix("m."): tensor for name, tensor in converted.items()}
    arguments = {"num_bits": 4, "symmetric": False, "group_size": group_size}
    return stored, _decompressed(PackedQuantizationCompressor, state, _scheme(arguments))


def awq(group_size):
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    return Scheme(config | {"zero_point": True}, partial(_awq, group_size=group_size))


def _gptq(matrix, bits, group_size, sym, desc_act, checkpoint_format):
    columns = matrix.shape[1]
    places = torch.randperm(columns) if desc_act else torch.arange(columns)
    groups = places // (group_size if group_size > 0 else columns)
    codes, scales, zeros = _integers(matrix, bits, groups, sym)
    stored = {".qweight": _words(codes, bits).T, ".qzeros": _words(zeros.T, bits)}
    if checkpoint_format == "gptq":
        stored[".qzeros"] -= _words(torch.ones(32 // bits), bits)
    stored |= {".scales": scales.T, ".g_idx": groups.int()}
    return stored, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits, group_size, sym=True, desc_act=False, checkpoint_format="gptq"):
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    settings["checkpoint_format"] = checkpoint_format
    return Scheme({"quant_method": "gptq"} | settings, partial(_gptq, **settings))


def _scheme(arguments):
    return q.QuantizationScheme(targets=["Linear"], weights=q.QuantizationArgs(**arguments))


def _decompressed(compressor, state, scheme):
    in_floats = state | {"weight_scale": state["weight_scale"].float()}
    return compressor.decompress(in_floats, scheme)["weight"]


def _compressed(matrix, compressor, scheme):
    arguments, (rows, columns) = scheme.weights, matrix.shape
    block = arguments.block_structure or (1, arguments.group_size or columns)
    blocks = _blocks(matrix, *(rows, columns) if arguments.strategy == "tensor" else block)
    scales, zeros = calculate_qparams(blocks.amin((-3, -1)), blocks.amax((-3, -1)), arguments)
    if arguments.strategy == "tensor":
        scales, zeros = scales.reshape(1), zeros.reshape(1)
    state = {"weight": matrix, "weight_scale": scales.bfloat16(), "weight_zero_point": zeros}
    state = compressor.compress(state, scheme)
    stored = {f".{name}": tensor for name, tensor in state.items()}
    return stored | {".input_scale": torch.ones(1)}, _decompressed(compressor, state, scheme)


def compressed(layout, **arguments):
    is_packed, scheme = layout == "pack-quantized", _scheme(arguments)
    compressor = PackedQuantizationCompressor if is_packed else NaiveQuantizationCompressor
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, format=layout)
    config = config.model_dump(mode="json") | {"sparsity_config": {}, "transform_config": {}}
    return Scheme(config, partial(_compressed, compressor=compressor, scheme=scheme))


def stored_as(name, scheme, matrix):
    """A matrix's tensors by their whole names, and its weights."""
    stored, weights = scheme.quantise(matrix.float())
    module = name.removesuffix(".weight")
    named = {
        (module if suffix.startswith(".") else name) + suffix: tensor.contiguous()
        for suffix, tensor in stored.items()
    }
    return named, weights.contiguous()


def write_folder(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _is_quantised(name, weight, scheme):
    """As publishers choose: not tables, routers, gates or the output head."""
    if weight.ndim == 3:
        return scheme.takes_stacks and "conv" not in name
    is_matrix = weight.ndim == 2 and min(weight.shape) >= 32 and name.endswith(".weight")
    return is_matrix and "layers." in name


def quantise_folder(source, into, scheme):
    """Returns the quantised folder, and one with the same weights as floats."""
    torch.manual_seed(0)
    packed, floats = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        stored, floats[name] = {name: weight}, weight
        if _is_quantised(name, weight, scheme):
            stored, floats[name] = stored_as(name, scheme, weight)
        packed |= stored
    config = json.loads((source / "config.json").read_text())
    folders = into / "quantised", into / "floats"
    for folder in folders:
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    write_folder(folders[0], packed, config | {"quantization_config": scheme.config})
    write_folder(folders[1], floats, config)
    return folders

"""Single matrices of every type and view, against the gguf package and NumPy."""

import itertools

import gguf
import numpy as np
import pytest

from bellpull import _core, _testing
from bellpull.engine.loading.weights.checkpoint import FLOAT_TYPES, mxfp4
from bellpull.engine.loading.weights.sources import core_source
from bellpull.errors import SetupError
from testing.blocks import ALL_TYPES, whole_rows, write_matrix, write_tensor


class Matrix:
    def __init__(self, tensor, kernels="portable", held_as=None, paired_rows=0, in_place=False):
        self.rows = tensor.shape[0]
        self.core = _testing.BareMatmuls(kernels, 1)
        self.core.load(core_source(tensor, held_as or tensor.type, paired_rows), in_place)

    def weights(self):
        return np.frombuffer(self.core.weights(0), "f4").reshape(self.rows, -1)

    def times(self, rows):
        return np.frombuffer(self.core.matmul(0, rows), "f4").reshape(-1, self.rows)


def assert_holds(tensor, expected):
    assert tensor.shape == expected.shape
    for kernels in _core.instruction_sets():
        assert np.array_equal(Matrix(tensor, kernels).weights(), expected), kernels
    rows = whole_rows(2, expected.shape[1])
    in_place, held = (Matrix(tensor, in_place=flag).times(rows) for flag in (True, False))
    assert in_place.tobytes() == held.tobytes()
    assert np.array_equal(tensor.floats(), expected.ravel())


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_a_type_is_held_without_loss(tmp_path, kind):
    assert_holds(*write_matrix(tmp_path / "a", kind, 70, 512))


@pytest.mark.parametrize("kind", ["MXFP4", "NVFP4"])
def test_every_8_bit_scale_is_read(tmp_path, kind):
    tensor, _ = write_matrix(tmp_path / "a", kind, 250, 64)
    data = np.frombuffer(tensor.file.read(tensor.offset, tensor.size), "u1").reshape(250, -1).copy()
    data[:, 0] = np.arange(2, 252)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    assert_holds(write_tensor(tmp_path / "b", data, kind, tensor.shape), expected)


@pytest.mark.parametrize("columns", [256, 2816])
@pytest.mark.parametrize("kind", ALL_TYPES)
def test_matmuls_are_right_and_a_row_ignores_its_neighbours(tmp_path, kind, columns):
    tensor, weights = write_matrix(tmp_path / "a", kind, 40, columns)
    rows = whole_rows(55, columns)
    expected = rows.astype("f8") @ weights.T.astype("f8")
    for kernels in _core.instruction_sets():
        matrix = Matrix(tensor, kernels)
        found = matrix.times(rows)
        assert np.abs(found - expected).max() < 2e-5 * expected.std(), kernels
        for count in (*range(1, 15), 20, 21, 25):
            assert np.array_equal(matrix.times(rows[-count:]), found[-count:]), (kernels, count)
        in_place = Matrix(tensor, kernels, in_place=True)
        for count in (1, 3, 55):
            assert np.array_equal(in_place.times(rows[-count:]), found[-count:]), (kernels, count)


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_a_type_takes_little_more_memory_than_its_file(tmp_path, kind):
    tensor, _ = write_matrix(tmp_path / "a", kind, 32, 256)
    assert _core.held_bytes(_core.TensorType[kind], 32, 256) <= 1.15 * tensor.size


@pytest.mark.parametrize("kind", sorted({*ALL_TYPES} - {*FLOAT_TYPES}))
def test_the_largest_codes_and_activations_do_not_overflow(tmp_path, kind):
    tensor, _ = write_matrix(tmp_path / "a", kind, 1, 256)
    # Every byte value fills a row, where that leaves the scales finite and not tiny.
    data = np.repeat(np.arange(256, dtype="u1")[:, None], tensor.size, axis=1)
    with np.errstate(all="ignore"):
        if kind[0] in "QI" and gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 32:
            data.reshape(256, 8, -1)[..., : 4 if kind.endswith("_1") else 2] = 0x30
        for at in {"Q4_K": [1, 3], "Q5_K": [1, 3], "Q6_K": [-1], "Q3_K": [-1]}.get(kind, []):
            data[:, at] = 0x30
        weights = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
        peaks = np.abs(weights).max(axis=1)
    usable = (peaks > 1e-20) & (peaks < 1e20)
    tensor = write_tensor(tmp_path / "b", data[usable], kind, weights[usable].shape)
    rows = np.repeat(np.array([[1], [-1]] * 25, "f4"), 256, axis=1)
    expected = rows @ weights[usable].T.astype("f8")
    # Rounding the activations costs up to 2 peaks, and a sum that wraps would cost 16 or more.
    for kernels in _core.instruction_sets():
        for count in (2, 50):
            error = np.abs(Matrix(tensor, kernels).times(rows[:count]) - expected[:count])
            assert (error < 3 * peaks[usable]).all(), kernels


@pytest.mark.parametrize(("kind", "at"), [("Q4_K", 0), ("Q5_K", 0), ("Q2_K", 80)])
def test_a_group_with_minimums_and_no_scales(tmp_path, kind, at):
    """llama.cpp writes a block of equal weights so."""
    tensor, _ = write_matrix(tmp_path / "a", kind, 32, 256)
    data = np.frombuffer(tensor.file.read(tensor.offset, tensor.size), "u1").reshape(32, -1).copy()
    data[:, at : at + 2] = 0
    rows = whole_rows(30, 256)
    expected = rows @ gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).T.astype("f8")
    tensor = write_tensor(tmp_path / "b", data, kind, tensor.shape)
    for kernels, count in itertools.product(_core.instruction_sets(), (1, 3, 30)):
        error = np.abs(Matrix(tensor, kernels).times(rows[:count]) - expected[:count])
        assert error.max() < 2e-5 * expected.std(), kernels


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("strips", [7, 13, 18])
def test_few_rows_take_every_strip_once(tmp_path, kind, strips):
    tensor, _ = write_matrix(tmp_path / "a", kind, 32 * strips - 5, 512)
    rows = whole_rows(9, 512)
    for kernels, count in itertools.product(_core.instruction_sets(), (1, 2, 3, 4)):
        matrix = Matrix(tensor, kernels)
        assert np.array_equal(matrix.times(rows[:count]), matrix.times(rows)[:count]), kernels


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_K", "MXFP4"])
def test_views_of_rows(tmp_path, kind):
    tensor, weights = write_matrix(tmp_path / "a", kind, 210, 256)
    assert_holds(tensor.rows(33, 1), weights[33:34])
    assert_holds(tensor.cut(70)[2].every_other(1), weights[141::2])
    assert_holds(tensor.every_other(0).cut(35)[1], weights[70:140:2])
    with pytest.raises(SetupError, match="too few rows"):
        tensor.rows(200, 11)


@pytest.mark.parametrize("kind", FLOAT_TYPES)
def test_transposed_views(tmp_path, kind):
    tensor, weights = write_matrix(tmp_path / "a", kind, 128, 90)
    second = tensor.cut(64)[1].transposed()
    assert_holds(second, weights[64:].T)
    assert_holds(second.every_other(1).rows(3, 40), weights[64:].T[1::2][3:43])
    assert_holds(tensor.every_other(1).transposed(), weights[1::2].T)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    expected = gguf.dequantize(gguf.quantize(weights[64:].T.copy(), q8_0), q8_0)
    assert np.array_equal(Matrix(second, held_as="Q8_0").weights(), expected)


def test_mxfp4_with_its_scales_apart_agrees_with_transformers(tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random = np.random.default_rng(0)
    codes, powers = (
        random.integers(0, 256, (3, 70, 2, 16), "u1"),
        random.integers(110, 130, (3, 70, 2), "u1"),
    )
    expected = convert_moe_packed_tensors(torch.tensor(codes), torch.tensor(powers))
    expected = expected.float().numpy().swapaxes(1, 2)
    blocks = write_tensor(tmp_path / "a_blocks", codes, "U8", codes.shape)
    scales = write_tensor(tmp_path / "a_scales", powers, "U8", powers.shape)
    assert_holds(mxfp4(blocks, scales).cut(70)[1], expected[1])
    assert_holds(mxfp4(blocks, scales).cut(70)[2].every_other(1), expected[2, 1::2])
    with pytest.raises(SetupError, match="not MXFP4 blocks"):
        mxfp4(blocks, scales.rows(0, 5))


def test_a_type_with_levels_is_refused_without_them(tmp_path):
    kind = _core.TensorType.IQ3_S
    source = _core.TensorSource(_core.File(str(tmp_path)), 0, kind, 32, 256, kind)
    with pytest.raises(ValueError, match="codebook"):
        _testing.BareMatmuls("portable", 1).load(source)

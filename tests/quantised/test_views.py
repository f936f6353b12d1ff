"""Views that the core makes from another tensor as it reads it, against NumPy."""

import gguf
import numpy as np
import pytest

from bellpull.engine.loading.weights.checkpoint import FLOAT_TYPES
from bellpull.errors import SetupError
from testing.blocks import ALL_TYPES, write_matrix
from testing.core import relative_error
from tests.core.test_matrices import Matrix, assert_holds
from tests.quantised.test_matrices import ROUNDING, packed
from tests.support.quantised import fp8


def in_q8_0(weights):
    kind = gguf.GGMLQuantizationType.Q8_0
    return gguf.dequantize(gguf.quantize(np.ascontiguousarray(weights), kind), kind)


@pytest.mark.parametrize("kind", FLOAT_TYPES)
def test_floats_are_padded_with_columns_of_zeros(tmp_path, kind):
    tensor, weights = write_matrix(tmp_path / "a", kind, 70, 76)
    expected = np.pad(weights, [(0, 0), (0, 20)])
    assert_holds(tensor.padded(), expected)
    assert_holds(tensor.padded().rows(3, 40).every_other(1), expected[4:43:2])
    assert_holds(tensor.transposed().padded(), np.pad(weights.T, [(0, 0), (0, 26)]))
    assert np.array_equal(Matrix(tensor.padded(), held_as="Q8_0").weights(), in_q8_0(expected))
    assert tensor.padded().padded() == tensor.padded()


def test_fp8_is_padded_too(tmp_path):
    tensor, weights = packed(tmp_path, fp8([128, 128]), 40, 140)
    found = Matrix(tensor.padded()).weights()
    assert relative_error(found[:, :140], weights) < ROUNDING["Q8_0"]
    assert np.array_equal(found[:, 140:], np.zeros((40, 20)))


@pytest.mark.parametrize("kind", sorted({*ALL_TYPES} - {*FLOAT_TYPES}))
def test_a_quantised_matrix_is_transposed_into_q8_0(tmp_path, kind):
    tensor, weights = write_matrix(tmp_path / "a", kind, 70, 256)
    view, expected = tensor.rows(5, 64).transposed(), weights[5:69].T
    assert np.array_equal(view.floats(), expected.ravel())
    assert np.array_equal(Matrix(view).weights(), in_q8_0(expected))
    with pytest.raises(SetupError, match="must be floats"):
        view.rows(0, 1)

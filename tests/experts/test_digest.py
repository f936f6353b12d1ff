"""The digest of a model that is too large to read whole at its first start."""

import math
import os

import numpy as np
import pytest

from bellpull.engine.loading.weights import digest
from bellpull.engine.loading.weights.checkpoint import Tensor, WeightsFile

TENSORS, TENSOR_BYTES = 4, 1 << 19
SAMPLES_EACH = 4


@pytest.fixture
def digest_with(tmp_path, monkeypatch):
    """The digest of tensors of zeros, each in so many parts, of which one is changed."""
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    monkeypatch.setattr(digest, "MOST_WHOLE_BYTES", TENSOR_BYTES)
    monkeypatch.setattr(digest, "SAMPLES", SAMPLES_EACH * TENSORS)

    def of(changed, parts, name, stack=()):
        data = np.zeros((parts * TENSORS, TENSOR_BYTES // parts), "u1")
        data[changed] = 1
        (path := tmp_path / f"{changed}").write_bytes(data.tobytes())
        file, shape = WeightsFile(path), (*stack, TENSOR_BYTES // 4 // math.prod(stack), 1)
        starts = range(0, data.size, TENSOR_BYTES)
        return digest.digest_of(
            [Tensor(name.format(at), file, at, TENSOR_BYTES, "F32", shape) for at in starts]
        )

    return of


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("layers.0.mlp.experts.{}.up_proj.weight", SAMPLES_EACH * digest.SAMPLE_BYTES),
        ("blk.{}.ffn_up.weight", TENSOR_BYTES),
    ],
)
def test_only_experts_are_sampled(digest_with, monkeypatch, name, expected):
    read_bytes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: read_bytes.append(args[1]) or pread(*args))
    digest_with(0, 1, name)
    assert sum(read_bytes) == TENSORS * expected


@pytest.mark.parametrize(
    ("name", "parts", "stack"),
    [
        ("layers.0.mlp.experts.{}.up_proj.weight", SAMPLES_EACH, ()),
        ("blk.{}.ffn_up_exps.weight", 16, (16,)),
        ("layers.{}.mlp.experts.gate_up_proj", 32, (16,)),
        ("layers.{}.mlp.experts.gate_up_proj_scale", 8, (TENSOR_BYTES // 4,)),
    ],
)
def test_a_change_to_any_one_matrix_of_any_expert_shows(digest_with, name, parts, stack):
    found = {digest_with(changed, parts, name, stack) for changed in range(parts * TENSORS)}
    found.add(digest_with(slice(0), parts, name, stack))
    assert len(found) == parts * TENSORS + 1
    assert digest_with(0, parts, name, stack) in found  # the same weights, written again

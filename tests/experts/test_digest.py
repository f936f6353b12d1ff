"""The digest of a model that is too large to read whole at its first start."""

import os

import numpy as np

from bellpull.engine.loading.weights import digest
from bellpull.engine.loading.weights.checkpoint import Tensor, WeightsFile

TENSORS, TENSOR_BYTES = 8, 1 << 18


def test_only_large_experts_are_sampled_and_all_over_each_tensor(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    monkeypatch.setattr(digest, "MOST_WHOLE_BYTES", TENSOR_BYTES)
    monkeypatch.setattr(digest, "SAMPLES", 4 * TENSORS)
    read_bytes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: read_bytes.append(args[1]) or pread(*args))

    def digest_with(changed_quarter, name="ffn_up_exps"):
        data = np.zeros((4 * TENSORS, TENSOR_BYTES // 4), "u1")
        data[changed_quarter] = 1
        (path := tmp_path / f"{changed_quarter}").write_bytes(data.tobytes())
        file, shape = WeightsFile(path), (TENSOR_BYTES // 4,)
        starts = range(0, data.size, TENSOR_BYTES)
        return digest.digest_of(
            [
                Tensor(f"blk.{at}.{name}.weight", file, at, TENSOR_BYTES, "F32", shape)
                for at in starts
            ]
        )

    first = digest_with(0)
    assert sum(read_bytes) == 4 * TENSORS * digest.SAMPLE_BYTES
    assert len({first, *map(digest_with, range(4 * TENSORS))}) == 4 * TENSORS
    read_bytes.clear()
    digest_with(0, "ffn_up")
    assert sum(read_bytes) == TENSORS * TENSOR_BYTES

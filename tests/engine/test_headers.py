"""Both readers on headers that are cut or corrupted: sound tensors or one clear line."""

import itertools
import os
import re
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from bellpull.engine.loading.weights.folder import read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.errors import SetupError

TENSORS = {"a": np.ones((4, 32), "f4"), "b": np.ones((2, 3, 32), "f2"), "c": np.ones(8, "f4")}
DATA_BYTES = sum(tensor.nbytes for tensor in TENSORS.values())
# What turns a length or a count into a trap, in binary and in JSON.
TRAPS = [
    *((1 << bits).to_bytes(8, "little") for bits in (16, 22, 26, 31, 63)),
    *(b"\xff" * 8, bytes(8), b"\x09\0\0\0" * 6, b"99999999", b"-1", b"[[[[", b'"', b"\\n"),
]
EDITS = st.lists(
    st.tuples(st.integers(0, 9999), st.sampled_from(TRAPS) | st.binary(min_size=1, max_size=4)),
    min_size=1,
    max_size=3,
)


class ModelFile:
    def __init__(self, path, read):
        self.path, self._read, self.data = path, read, path.read_bytes()

    def outcome(self, data, size=None):
        """The tensors, or the refusal. A size adds zeros, as a download that stopped leaves."""
        self.path.unlink()  # overwriting would wait for the disk
        self.path.write_bytes(data)
        os.truncate(self.path, size or len(data))
        try:
            return self._read().tensors
        except SetupError as error:
            refusal = str(error)
        assert re.fullmatch(f"{re.escape(str(self.path))}.+; .+", refusal)  # cause; fix
        return refusal


@pytest.fixture(scope="module", params=["gguf", "safetensors"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    path = folder / f"model.{request.param}"
    if request.param == "safetensors":
        (folder / "config.json").write_text("{}")
        save_file(TENSORS, path, {"format": "pt"})
        return ModelFile(path, lambda: read_folder(folder))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "bc", "é"])
    writer.add_token_scores([0.0, 1.0, 2.0])
    writer.add_array("nested", [[1, 2], [3]])
    for name, tensor in TENSORS.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return ModelFile(path, lambda: read_gguf(path))


def test_the_whole_file_is_read(model):
    tensors = model.outcome(model.data)
    for name, values in TENSORS.items():
        assert np.array_equal(tensors[name].floats().reshape(tensors[name].shape), values)


def test_a_file_cut_anywhere_is_refused(model):
    for size in range(len(model.data)):
        refusal = model.outcome(model.data[:size])
        assert "cut short" in refusal if size > 8 else isinstance(refusal, str)


@settings(max_examples=500)
@given(edits=EDITS, is_large=st.booleans())
def test_a_corrupted_header_gives_sound_tensors_or_a_refusal_in_bounded_memory(
    model, edits, is_large
):
    data = bytearray(model.data)
    for place, trap in edits:
        at = place % (len(data) - DATA_BYTES)
        data[at : at + len(trap)] = trap
    size = 8 << 30 if is_large else len(data)
    tracemalloc.start()
    try:
        outcome = model.outcome(data, size)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (400 << 20 if is_large else 1 << 20)
    if not isinstance(outcome, str):
        places = sorted((t.offset, t.offset + t.size) for t in outcome.values())
        edges = [0, *itertools.chain(*places), size]
        assert edges == sorted(edges)

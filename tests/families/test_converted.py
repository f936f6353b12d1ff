"""Each family's GGUF file, as llama.cpp's own converter writes it, against transformers."""

import json
import subprocess

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.models import describe
from bellpull.engine.models.draft_file import is_draft_layer, with_draft_layer
from bellpull.errors import SetupError
from testing.core import Core, relative_error
from tests.support.draft_layers import add_draft_layer
from tests.support.drafting import drafted
from tests.support.families import FAMILIES, TOKENS, TOLERANCE, write_family
from tests.support.models import finish, reference, reference_logits
from tests.support.published import quantise_as_modelopt, write_gemma4_unified

pytestmark = pytest.mark.full

# GGUF has no place for these, so a file is read as if they had the published models' values.
NOT_STORED = {"mistral": {"sliding_window": 4096}, "gpt_oss": {"swiglu_limit": 7.0}}
# The converter knows tokenizers by a hash, and ours is made up. Only the weights matter here.
CONVERT = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion import base
prepare = base.TextModel.prepare_metadata
def without_vocabulary(self, vocab_only):
    self.set_vocab = lambda: None
    prepare(self, vocab_only)
base.TextModel.prepare_metadata = without_vocabulary
script, sys.argv = sys.argv[1] + "/convert_hf_to_gguf.py", sys.argv[1:]
runpy.run_path(script, run_name="__main__")
"""


def converted(peers, folder, *flags):
    path = folder.with_suffix(".gguf")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"pad{n}": n for n in range(259, 300)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    command = [peers / "venv/bin/python", "-c", CONVERT, peers / "src/llama", folder, *flags]
    done = subprocess.run([*command, "--outtype", "f32", "--outfile", path], capture_output=True)
    assert done.returncode == 0, done.stderr[-1500:].decode()
    return path


@pytest.mark.parametrize(
    ("name", "flags"),
    [*((name, ()) for name in FAMILIES), ("qwen3_5_moe", ("--fuse-gate-up-exps",))]
    + [(name, ("--fuse-qkv",)) for name in ("llama3", "gemma4")],
)
def test_a_converted_file_agrees(peers, tmp_path, name, flags):
    folder = write_family(tmp_path / "model", name, **NOT_STORED.get(name, {}))
    expected = reference_logits(reference(folder), TOKENS)
    if name.startswith(("qwen3_5", "qwen3_next")):  # they are published with one
        add_draft_layer(folder, name)
    assert (
        relative_error(Core(converted(peers, folder, *flags)).logits(TOKENS), expected) < TOLERANCE
    )


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_next"])
def test_a_converted_draft_layer_guesses_the_same_in_the_file_or_apart(peers, tmp_path, name):
    add_draft_layer(folder := write_family(tmp_path / "model", name), name)
    assert drafted(Core(converted(peers, folder)), TOKENS[:40]) == drafted(
        Core(folder), TOKENS[:40]
    )
    whole = read_gguf(folder.with_suffix(".gguf").rename(tmp_path / "whole.gguf"))
    main = read_gguf(converted(peers, folder, "--no-mtp").rename(tmp_path / "main.gguf"))
    apart = read_gguf(converted(peers, folder, "--mtp"))
    assert [is_draft_layer(each) for each in (whole, main, apart)] == [False, False, True]
    assert describe(main).draft is None
    found, expected = (
        describe(each).draft.layer for each in (with_draft_layer(main, apart), whole)
    )
    for own, other in zip(found.matrices, expected.matrices, strict=True):
        assert np.array_equal(own.tensor.floats(), other.tensor.floats())
    with pytest.raises(SetupError, match="--model-draft"):
        describe(apart)


def test_qwen3_8s_draft_layer_in_a_gguf_file_guesses_as_in_a_folder(peers, tmp_path, monkeypatch):
    """The converter leaves it out, so it is laid out here as the published draft files have it."""
    single = add_draft_layer(folder := write_family(tmp_path / "model", "qwen4"), "qwen4")
    own = load_file(folder / "model.safetensors")
    apart = {
        "eh_proj": torch.cat([own["mtp.fc_embedding.weight"], own["mtp.fc_hidden.weight"]], 1),
        "enorm": own["mtp.pre_fc_norm_embedding.weight"] + 1,
        "hnorm": own["mtp.pre_fc_norm_hidden.weight"] + 1,
    }
    writer = gguf.GGUFWriter(tmp_path / "mtp.gguf", "qwen4exp")
    writer.add_block_count(5)
    writer.add_nextn_predict_layers(1)
    for name, weight in apart.items():
        writer.add_tensor(f"blk.4.nextn.{name}.weight", weight.numpy())
    for tensor in gguf.GGUFReader(converted(peers, single)).tensors:
        writer.add_tensor(tensor.name.replace("blk.0.", "blk.4."), tensor.data)
    finish(writer)
    both = with_draft_layer(read_gguf(converted(peers, folder)), read_gguf(tmp_path / "mtp.gguf"))
    expected = drafted(Core(folder), TOKENS[:70])
    monkeypatch.setattr("testing.core.read_gguf", lambda _: both)
    assert drafted(Core(both.path), TOKENS[:70]) == expected


def test_a_converted_gemma4_unified_agrees_and_keeps_its_suppressed_tokens(peers, tmp_path):
    folder = write_gemma4_unified(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [5, 6]}')
    expected, path = reference_logits(reference(folder), TOKENS), converted(peers, folder)
    assert relative_error(Core(path).logits(TOKENS), expected) < TOLERANCE
    assert read_gguf(path).config["tokenizer.ggml.suppress_tokens"] == [5, 6]


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "qwen3_5", "gemma4", "gemma4_moe"])
def test_a_file_converted_from_nvfp4_agrees(peers, tmp_path, name):
    # The converter reorders value heads in whole blocks.
    changes = {"linear_value_head_dim": 64} if name == "qwen3_5" else {}
    source = write_family(tmp_path / "source", name, **changes)
    folder = quantise_as_modelopt(source, tmp_path / "model")
    if name == "qwen3_5":
        add_draft_layer(folder, name)
    path = converted(peers, folder)
    assert read_gguf(path).tensors["blk.3.attn_q.weight"].type == "NVFP4"
    expected = reference_logits(reference(source), TOKENS)
    found, at_q8_0 = (
        np.median(list(map(relative_error, core.logits(TOKENS), expected)))
        for core in (Core(path), Core(source, quantize="q8_0"))
    )
    assert found < at_q8_0  # any quantised type rounds the activations to 8 bits

"""Each family's GGUF file, as llama.cpp's own converter writes it, against transformers."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from testing.core import Core, relative_error
from tests.support.families import FAMILIES, TOKENS, TOLERANCE, write_family
from tests.support.models import reference, reference_logits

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


def add_draft_layer(folder):
    """Qwen3.5 is published with one, which the converter puts after the others."""
    weights = load_file(folder / "model.safetensors")
    last = {n.replace("model.layers.3.", "mtp.layers.0."): w.clone() for n, w in weights.items()}
    weights |= {name: w for name, w in last.items() if name.startswith("mtp.")}
    save_file(weights | {"mtp.norm.weight": torch.ones(128)}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))


@pytest.mark.parametrize(
    ("name", "flags"),
    [*((name, ()) for name in FAMILIES), ("qwen3_5_moe", ("--fuse-gate-up-exps",))]
    + [(name, ("--fuse-qkv",)) for name in ("llama3", "gemma4")],
)
def test_a_converted_file_agrees(peers, tmp_path, name, flags):
    folder = write_family(tmp_path / "model", name, **NOT_STORED.get(name, {}))
    path, expected = tmp_path / "model.gguf", reference_logits(reference(folder), TOKENS)
    if name.startswith("qwen3_5"):
        add_draft_layer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {f"pad{n}": n for n in range(259, 300)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    command = [peers / "venv/bin/python", "-c", CONVERT, peers / "src/llama", folder, *flags]
    done = subprocess.run([*command, "--outtype", "f32", "--outfile", path], capture_output=True)
    assert done.returncode == 0, done.stderr[-1500:].decode()
    assert relative_error(Core(path).logits(TOKENS), expected) < TOLERANCE

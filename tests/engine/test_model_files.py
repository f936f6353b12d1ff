"""Model files as people really have them: split, cut short, or not models at all."""

import json
import os
import random
import shutil

import gguf
import numpy as np
import pytest

from bellpull.engine.loading.loader import load
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.digest import digest_of
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.locate import locate
from bellpull.errors import SetupError
from testing.core import Core
from tests.support.models import convert, write_tiny

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 269060552\n"
HTML = b"\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"


def open_model(path, **settings):
    return load(EngineSettings(str(path), **{"kv_tokens": 64, **settings}), lambda share: None)


def refusal(path, **settings):
    with pytest.raises(SetupError) as caught:
        open_model(path, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    return convert(tiny, tmp_path_factory.mktemp("whole") / "tiny.gguf", "Q8_0")[0]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "my model")


def test_a_split_gguf_opens_from_any_part_and_names_a_missing_one(tiny, whole, tmp_path):
    convert(tiny, tmp_path / "tiny.gguf", "Q8_0", split_max_tensors=15)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    for part in parts[:2]:
        assert np.array_equal(Core(part).logits([1, 2, 3]), Core(whole).logits([1, 2, 3]))
    assert open_model(tmp_path).name == "tiny"
    parts[2].unlink()
    assert "tiny-00003-of-00003.gguf is missing" in refusal(parts[0])
    assert "one part of a split model" in refusal(parts[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-1000], "cut short"),
        (lambda data: data[:300], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: LFS, "Git LFS pointer"),
        (lambda data: HTML, "HTML page"),
        (lambda data: b"PK\x03\x04" + bytes(100), "is not a"),
    ],
)
def test_a_broken_file_gets_one_line_that_names_the_cause(whole, folder, spoil, cause):
    (folder / "a.gguf").write_bytes(spoil(whole.read_bytes()))
    assert cause in refusal(folder / "a.gguf")
    weights = folder / "model.safetensors"
    weights.write_bytes(spoil(weights.read_bytes()))
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture 'mamba'"),
        ({"metadata": {"tokenizer.ggml.pre": "novel"}}, "pre-tokenizer 'novel'"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, "'rwkv' tokenizer"),
        ({"metadata": {"llama.rope.scaling.type": "dynamic"}}, "'dynamic'"),
        ({"metadata": {"llama.feed_forward_length": 64}}, "has the shape"),
        ({"tensors": {"blk.0.attn_novel.weight": np.zeros(256, "f4")}}, "blk.0.attn_novel.weight"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tiny, tmp_path, options, cause):
    assert cause in refusal(convert(tiny, tmp_path / "a.gguf", **{"kinds": "Q8_0", **options})[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mpnet"}, "architecture 'mpnet'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_hidden_layers": 5}, "lacks the tensor model.layers.4"),
        ({"num_hidden_layers": 3}, "model.layers.3"),
        ({"hidden_size": -1}, "hidden_size"),
        ({"rope_parameters": "x"}, "unusable configuration"),
    ],
)
def test_a_configuration_that_does_not_fit_is_refused(folder, change, cause):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_saved_on_windows_loads(folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert open_model(folder).context == 2048


def test_missing_files_are_named(tmp_path):
    folder = write_tiny(tmp_path, max_shard_size="2MB")
    for name in ("tokenizer.json", next(folder.glob("model-00002*")).name, "config.json"):
        (folder / name).unlink()
        assert f"{name} is missing" in refusal(folder)
    assert "does not exist" in refusal(tmp_path / "nothing.gguf")
    assert "does not exist" in refusal("models/nothing.gguf")


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_corrupted_header_loads_or_is_refused_but_never_crashes(whole, folder, kind):
    source = whole if kind == "gguf" else folder / "model.safetensors"
    target = folder / ("a.gguf" if kind == "gguf" else "model.safetensors")
    data, rng, refused = source.read_bytes(), random.Random(0), 0
    for _ in range(300):
        spoilt = bytearray(data)
        spoilt[rng.randrange(rng.choice([700, 8000]))] = rng.choice(
            [0, 0x39, 0xFF, rng.randrange(256)]
        )
        target.write_bytes(spoilt)
        try:
            open_model(target, threads=1)
        except SetupError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layer_split": "4"}, "from 1 to 3"),
        ({"layer_split": "2,1"}, "rising"),
        ({"layer_split": "half"}, "`auto`"),
        ({"layer_split": "2", "batch": 3}, "does not divide --batch 3; use --batch 4"),
        ({"kv_tokens": 10**12}, "--kv-tokens"),
        ({"quantize": "q4_0"}, "already quantised"),
        ({"kernels": "sparc"}, "cannot run the sparc kernels"),
    ],
)
def test_settings_that_cannot_work_name_the_fix(whole, settings, cause):
    assert cause in refusal(whole, **settings)


def test_the_fingerprint_follows_the_arithmetic_and_nothing_else(tiny, tmp_path):
    usual = open_model(tiny).fingerprint
    assert open_model(tiny, threads=3, layer_split=" 1, 3", batch=6).fingerprint == usual
    assert open_model(tiny, quantize="q8_0").fingerprint != usual
    assert open_model(write_tiny(tmp_path, seed=1)).fingerprint != usual
    assert "portable" in open_model(tiny, kernels="portable").fingerprint


def test_a_hub_id_gives_the_cached_folder_also_when_the_hub_is_down(smol, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert locate(f"https://huggingface.co/{name}") == (smol, name, None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert locate(f"{name}:Q8_0") == (smol, name, "q8_0")
    with pytest.raises(SetupError, match="hub did not give it"):
        locate("nobody/nothing")


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    status = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_the_fingerprint_covers_every_byte_and_only_the_first_start_reads_them(folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent / "cache"))
    first = open_model(folder).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr("bellpull.engine.loading.weights.digest._read")
        assert open_model(folder).fingerprint == first
    flip_last_byte(folder / "model.safetensors")
    assert open_model(folder).fingerprint != first
    flip_last_byte(folder / "model.safetensors")
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert open_model(folder).fingerprint == first


def test_any_byte_of_any_tensor_changes_the_digest(whole, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    monkeypatch.setattr("bellpull.engine.loading.weights.digest.READ_BYTES", 1000)
    rng, data, digests = random.Random(0), whole.read_bytes(), set()
    tensors = gguf.GGUFReader(whole).tensors
    for tensor in tensors:
        changed = bytearray(data)
        changed[tensor.data_offset + rng.randrange(tensor.n_bytes // 2, tensor.n_bytes)] ^= 1
        (path := tmp_path / "changed.gguf").write_bytes(changed)
        digests.add(digest_of(read_gguf(path).tensors.values()))
    assert len(digests) == len(tensors)


def test_an_adapter_is_refused_by_name(tiny, folder, tmp_path):
    (folder / "adapter_config.json").write_text("{}")
    assert "adapter_config.json describes a LoRA adapter" in refusal(folder)
    path, _ = convert(tiny, tmp_path / "lora.gguf", "Q8_0", {"general.type": "adapter"})
    assert "is a LoRA adapter" in refusal(path)

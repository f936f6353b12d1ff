"""Which files are the model, in a repository or a folder that has others too."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from bellpull.engine.loading.weights.choice import choose_weights
from bellpull.engine.loading.weights.locate import locate
from bellpull.errors import SetupError
from tests.engine.test_model_files import LFS, open_model, refusal
from tests.support.models import convert, write_tiny

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        " + bytes(4072)
GGUFS = [
    *("m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-Q8_0.gguf"),
    *("big/m-Q6_K-00001-of-00002.gguf", "big/m-Q6_K-00002-of-00002.gguf", "README.md"),
]
QWEN_SHARD = "model.safetensors-00001-of-00001.safetensors"
FOLDER = ["model.safetensors", "config.json", "tokenizer.json", "onnx/model.onnx"]
IN_FOLDER = ["Q5_K_M/m-00001-of-00002.gguf", "Q5_K_M/m-00002-of-00002.gguf"]
COMPANIONS = [
    *(f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "mmproj", "DFlash")),
    *("m-Q8_0-MTP.gguf", "MTP/m-Q8_0.gguf", "m-eagle3-Q8_0.gguf", "m.mmproj-Q8_0.gguf"),
    *("imatrix.gguf", "imatrix_unsloth.gguf", "m-imatrix.gguf", "m-BF16.imatrix.gguf"),
    *("._m-Q8_0.gguf", "__MACOSX/m-Q8_0.gguf", "m-Q8_0.gguf.part", "my-model-Q8_0 (1).gguf"),
]


@pytest.mark.parametrize(
    ("files", "quant", "chosen"),
    [
        (GGUFS, None, GGUFS[:1]),
        (GGUFS, "q8_0", GGUFS[1:2]),
        (GGUFS, "F16", GGUFS[3:4]),
        (GGUFS, "Q6_K", GGUFS[5:7]),
        ([*GGUFS, "m-Q6_K.gguf"], "Q6_K", ["m-Q6_K.gguf"]),
        ([*GGUFS[5:7], "old/m-Q6_K-00001-of-00001.gguf"], None, GGUFS[5:7]),
        ([*GGUFS, *IN_FOLDER, "Q6_K_L/m-00001-of-00001.gguf"], "q5_k_m", IN_FOLDER),
        ([*GGUFS, "m-UD-Q4_K_XL.gguf"], "Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ([*GGUFS, "m-q4_0-qat.gguf"], "Q4_0", ["m-q4_0-qat.gguf"]),
        ([*GGUFS, "m-IQ3_M-imatrix.gguf"], "IQ3_M", ["m-IQ3_M-imatrix.gguf"]),
        (["M-Q8_0.GGUF", "M-F16.GGUF"], None, ["M-Q8_0.GGUF"]),
        (["m-MTP-Q8_0.gguf", "mtp-Q4_K_M.gguf"], None, ["m-MTP-Q8_0.gguf"]),
        ([*GGUFS, "config.json", "mtp.safetensors"], None, GGUFS[:1]),
        ([QWEN_SHARD, "config.json", "consolidated.safetensors"], None, [QWEN_SHARD]),
        ([*FOLDER, "model.fp16.safetensors"], None, FOLDER[:1]),
        (FOLDER, "Q8_0", FOLDER[:1]),
    ],
)
def test_only_the_wanted_files_of_a_repository_are_chosen(files, quant, chosen):
    assert choose_weights("a/b", files, quant) == chosen


@pytest.mark.parametrize("quant", [None, "Q8_0"])
def test_a_companion_is_never_taken_for_the_model(quant):
    files = [*COMPANIONS, "my-model-Q8_0.gguf"]
    assert choose_weights("a/b", files, quant) == ["my-model-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("files", "quant", "cause"),
    [
        (GGUFS, "Q2_K", "has m-BF16, m-Q4_K_M, m-Q6_K, m-Q8_0, m.f16; choose"),
        (GGUFS, "Q4_K", "choose one"),
        ([*GGUFS, "mtp-m-Q4_0.gguf"], "Q4_0", "choose one"),
        (FOLDER, "Q4_K_M", "a/b:Q8_0"),
        (["eagle3-m-Q8_0.gguf"], None, "go with a model"),
        (["consolidated.safetensors", "params.json"], None, "Mistral's own format"),
        (["adapter_model.safetensors", "adapter_config.json"], None, "LoRA adapter"),
        (["config.json", "pytorch_model.bin", "onnx/model.safetensors"], None, "neither"),
        (["model.safetensors"], None, "no config.json"),
    ],
)
def test_a_repository_without_the_model_says_what_it_has(files, quant, cause):
    with pytest.raises(SetupError, match=cause):
        choose_weights("a/b", files, quant)


def add(folder, names, data=APPLE_DOUBLE):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("shape", ["whole", "with an index", "without an index"])
def test_litter_beside_safetensors_changes_nothing(tiny, tmp_path, shape):
    folder = write_tiny(tmp_path, max_shard_size="1GB" if shape == "whole" else "4MB")
    if shape == "without an index":
        (folder / "model.safetensors.index.json").unlink()
    first = min(folder.glob("*.safetensors")).stem
    add(folder, [f"._{path.name}" for path in folder.iterdir()])
    add(folder, [".DS_Store", "Thumbs.db", f"{first}.safetensors:Zone.Identifier", "._m.gguf"])
    add(folder, [f"{first}{copy}.safetensors" for copy in (" (1)", " - Copy", " copy 2")])
    add(folder, ["consolidated.safetensors", "original/model.safetensors", "onnx/m.onnx"], LFS)
    assert open_model(folder).fingerprint == open_model(tiny).fingerprint


def test_a_whole_file_comes_before_the_shards_of_an_older_save(tiny, tmp_path):
    folder = write_tiny(tmp_path, max_shard_size="4MB", seed=1)
    shutil.copy(tiny / "model.safetensors", folder)
    assert open_model(folder).fingerprint == open_model(tiny).fingerprint


def test_weights_under_another_name_are_still_read(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "weights (1).safetensors")
    save_file({"a": np.zeros(1)}, folder / "._weights (1).safetensors")
    assert open_model(folder).fingerprint == open_model(tiny).fingerprint


@pytest.mark.parametrize("model", ["my-model-Q8_0.gguf", "Q8_0/M-00001-of-00001.GGUF"])
def test_a_folders_gguf_model_is_found_among_litter_and_companions(tiny, tmp_path, model):
    add(tmp_path, COMPANIONS if "/" not in model else ["mmproj.gguf", "._model.safetensors"])
    add(tmp_path, [model], convert(tiny, tmp_path / "converted", "Q8_0")[0].read_bytes())
    assert locate(str(tmp_path)).path == tmp_path / model
    assert open_model(tmp_path).context == 2048


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_an_lfs_pointer_in_place_of_a_small_file_is_named(tiny, tmp_path, name):
    add(folder := shutil.copytree(tiny, tmp_path / "model"), [name], LFS)
    assert f"{name} is a Git LFS pointer" in refusal(folder)


def test_a_download_that_has_not_ended_is_named(tmp_path):
    add(tmp_path, ["m-Q8_0.gguf.crdownload"])
    assert "m-Q8_0.gguf.crdownload, a download that has not ended" in refusal(tmp_path)


@pytest.mark.parametrize("kind", ["imatrix", "mmproj"])
def test_a_companion_that_is_given_as_the_model_is_named(tiny, tmp_path, kind):
    path, _ = convert(tiny, tmp_path / "a.gguf", "Q8_0", {"general.type": kind})
    assert "not a model; give -m the model that it goes with" in refusal(path)

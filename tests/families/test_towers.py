"""Each family that takes images, from an image's file to the logits, against transformers."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from testing.core import relative_error
from tests.families.test_converted import converted
from tests.families.test_images import SMOLVLM
from tests.support.families import TOLERANCE
from tests.support.seeing import CONTENT, Loaded, assert_agrees
from tests.support.towers import TOWERS, expected, tower_folder, write_tower


@pytest.mark.parametrize("name", TOWERS)
def test_a_folder_agrees_and_has_the_same_bits_in_chunks_on_two_stages(name):
    folder = tower_folder(name)
    whole = assert_agrees(Loaded(folder), folder, name)
    assert np.array_equal(Loaded(folder, layer_split="1").logits(CONTENT, 23)[1], whole)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_cached_prefix_may_end_inside_an_image(name):
    loaded = Loaded(tower_folder(name))
    whole = loaded.logits(CONTENT)[1]
    assert np.array_equal(loaded.logits(CONTENT, 9, start=32)[1], whole[32:])


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "qwen4", "gemma3", "gemma4_moe"])
def test_the_comparison_would_notice_images_that_attention_takes_for_text(name):
    loaded = Loaded(folder := tower_folder(name))
    loaded.parts.card.vision.has_grids = False
    error = relative_error(loaded.logits(CONTENT)[1], expected(folder, name, CONTENT)[1])
    assert error > 2 * TOLERANCE


def as_published(source, folder):
    """transformers now saves Qwen3-VL's experts transposed, and SigLIP under another name."""
    weights = load_file(shutil.copytree(source, folder, dirs_exist_ok=True) / "model.safetensors")
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    if model_type == "qwen3_vl_moe":
        weights |= {n: w.mT.contiguous() for n, w in weights.items() if ".experts." in n}
    if model_type == "gemma3":
        weights = {n.replace("_tower.", "_tower.vision_model."): w for n, w in weights.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma3"])
def test_a_folder_as_it_is_published_agrees(tmp_path, name):
    assert_agrees(Loaded(as_published(tower_folder(name), tmp_path)), tower_folder(name), name)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma4"])
def test_a_tower_is_quantised_with_its_model(name):
    loaded = Loaded(folder := tower_folder(name), quantize="q8_0", cache_type="q8_0")
    error = relative_error(loaded.logits(CONTENT)[1], expected(folder, name, CONTENT)[1])
    assert TOLERANCE < error < 0.05


def mmproj_of(peers, folder):
    path = converted(peers, folder, "--mmproj")
    return path.rename(path.with_name("tower.gguf"))


@pytest.mark.full
@pytest.mark.parametrize("name", TOWERS)
def test_converted_files_agree(peers, tmp_path, name):
    # GGUF does not say which way an image's rows look, and E2B is known by its width.
    text = {"use_bidirectional_attention": "vision"} if name == "gemma4" else {}
    source = write_tower(tmp_path / "source", name, text)
    folder = as_published(source, tmp_path / "model")
    if name == "gemma3":  # the converter takes the count of tokens from here
        path = folder / "preprocessor_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"image_seq_length": 49}))
    mmproj = str(mmproj_of(peers, folder))
    # Nor does it store an image's least and most tokens.
    limits = {"image_min_tokens": 9, "image_max_tokens": 80 if "qwen" in name else 70}
    flags = ["--no-mtp"] * name.startswith("qwen3_5")
    loaded = Loaded(converted(peers, folder, *flags), source, mmproj=mmproj, **limits)
    assert_agrees(loaded, source, name)


@pytest.mark.full
def test_smolvlm_has_the_same_logits_from_converted_files(peers, tmp_path):
    source = snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"])
    folder = shutil.copytree(source, tmp_path / "model")
    mmproj = str(mmproj_of(peers, folder))
    loaded = Loaded(converted(peers, folder), source, mmproj=mmproj)
    both = (each.logits(CONTENT[:2], image_edge=512)[1] for each in (loaded, Loaded(source)))
    assert relative_error(*both) < 5 * TOLERANCE

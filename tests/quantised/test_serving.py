"""Quantised folders as the commands take them."""

import json

import pytest
from safetensors.torch import load_file, save_file

from bellpull.cli.inspect import report
from bellpull.engine.loading.plan import open_headers
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.hub_file import START_BYTES
from testing.api import Api
from testing.core import Core
from tests.support.hub import REPO, Hub
from tests.support.quantised import awq, fp8, gptq, quantise_folder


@pytest.mark.full
def test_a_hubs_folder_is_inspected_from_its_header_and_then_served(processes, tiny, tmp_path):
    folder, _ = quantise_folder(tiny, tmp_path, awq(128))
    with Hub(tmp_path / "home") as hub:
        hub.add_folder(folder)
        assert processes.bellpull("inspect", REPO, env=hub.env).popen.wait(60) == 0
        assert hub.sent["model.safetensors"] <= START_BYTES
        api = Api(processes.bellpull("serve", "-m", REPO, env=hub.env).ready())
        body = {"prompt": [5, 6, 7], "n_predict": 1, "temperature": 0, "return_tokens": True}
        token = api.ask("/completion", **body)["tokens"][0]
    assert token == Core(folder).logits([5, 6, 7])[-1].argmax()


@pytest.mark.parametrize(
    ("scheme", "quantize", "bits"),
    [
        (awq(128), None, {("AWQ4", "Q5_0"): (4 + 20 / 128, 5.5)}),
        (gptq(4, 128), "q8_0", {("GPTQ4", "Q4_0"): (None, 4.5), ("F32", "Q8_0"): (32, 8.5)}),
        (fp8([128, 128]), None, {("FP8", "Q8_0"): (8, 8.5), ("F32", "F32"): (32, 32)}),
        (fp8([128, 128]), "q4_0", {("FP8", "Q4_0"): (8, 4.5)}),
    ],
)
def test_inspect_gives_the_bits_in_the_file_and_in_memory(tiny, tmp_path, scheme, quantize, bits):
    folder, _ = quantise_folder(tiny, tmp_path, scheme)
    found = report(EngineSettings(model=str(folder), quantize=quantize, device="cpu"))
    kinds = {(kind["type"], kind["held_as"]): kind for kind in found["types"]}
    for names, wanted in bits.items():
        kind = kinds[names]
        for key, expected in zip(("file_bytes", "memory_bytes"), wanted, strict=True):
            own = 8 * kind[key] / kind["weights"]
            # The tables' 300 rows are padded to 320.
            assert own == pytest.approx(expected or own, rel=0.07 if "F32" in names else 0.001)


def digest(folder):
    files = open_headers(EngineSettings(model=str(folder)))
    return files.identity(files.vocabulary()).digest


def test_the_digest_covers_the_scales(tiny, tmp_path):
    folder, _ = quantise_folder(tiny, tmp_path, gptq(4, 128))
    before, tensors = digest(folder), load_file(folder / "model.safetensors")
    tensors["model.layers.2.mlp.up_proj.scales"][0, 0] *= 2
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    assert digest(folder) != before


def test_the_digest_covers_how_the_zeros_are_read(tiny, tmp_path):
    folder, _ = quantise_folder(tiny, tmp_path, gptq(4, 128, sym=False))
    before, config = digest(folder), json.loads((folder / "config.json").read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    (folder / "config.json").write_text(json.dumps(config))
    assert digest(folder) != before

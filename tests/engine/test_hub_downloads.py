"""What is fetched from a hub repository: no weights, until the model is known to be served."""

import json

import numpy as np
import pytest

from bellpull.cli.inspect import report
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.hub_file import START_BYTES
from testing.api import Api
from testing.core import Core
from tests.support.hub import REPO, Hub
from tests.support.models import convert, write_tiny

# As Llama 3 has it: the one tensor whose values a plan needs. Here it is the last in its file.
ROPE_FREQS = {"rope_freqs.weight": np.linspace(1, 8, 16, dtype="f4")}
LONG_HEADER = {"general.description": "x" * 200_000}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as started:
        yield started


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("sharded"), max_shard_size="4MB")


@pytest.fixture(scope="module")
def split(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    convert(tiny, folder / "m-Q8_0.gguf", "Q8_0", LONG_HEADER, ROPE_FREQS, split_max_tensors=25)
    return folder


def run(processes, hub, *arguments):
    process = processes.bellpull(*arguments, env=hub.env)
    return process.popen.wait(60), process.log


def weight_bytes_sent(hub):
    return {name: n for name, n in hub.sent.items() if name.endswith((".safetensors", ".gguf"))}


def first_token(processes, hub):
    api = Api(processes.bellpull("serve", "-m", REPO, env=hub.env).ready())
    body = {"prompt": [5, 6, 7], "n_predict": 1, "temperature": 0, "return_tokens": True}
    return api.ask("/completion", **body)["tokens"][0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba"}, "owner/repo has the architecture 'mamba'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "another program ('hqq')"),
    ],
)
def test_a_folder_is_refused_from_its_config(processes, hub, sharded, change, cause):
    hub.add_folder(sharded)
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    status, log = run(processes, hub, "serve", "-m", REPO)
    assert (status, cause in log, weight_bytes_sent(hub)) == (1, True, {})


def test_an_adapter_beside_the_weights_is_refused_by_name(processes, hub, sharded):
    hub.add_folder(sharded)
    hub.files["adapter_config.json"] = b"{}"
    status, log = run(processes, hub, "serve", "-m", REPO)
    assert (status, "describes a LoRA adapter" in log) == (1, True)


@pytest.mark.parametrize(
    ("metadata", "flags", "cause"),
    [
        ({"general.architecture": "mamba"}, (), "owner/repo/m.gguf has the architecture 'mamba'"),
        ({"tokenizer.ggml.pre": "novel"}, (), "pre-tokenizer 'novel'"),
        ({}, ("--kv-tokens", 10**12), "--kv-tokens"),
    ],
)
def test_a_gguf_is_refused_from_its_header(processes, hub, tiny, tmp_path, metadata, flags, cause):
    hub.files["m.gguf"] = convert(tiny, tmp_path / "m.gguf", "Q8_0", metadata)[0].read_bytes()
    status, log = run(processes, hub, "serve", "-m", REPO, *flags)
    assert (status, cause in log, hub.sent) == (1, True, {"m.gguf": START_BYTES})


@pytest.mark.parametrize("honours_ranges", [True, False])
@pytest.mark.parametrize("model", ["sharded", "split"])
def test_inspect_reads_only_headers_and_reports_what_it_would_of_the_files(
    processes, hub, request, model, honours_ranges
):
    hub.add_folder(folder := request.getfixturevalue(model))
    hub.honours_ranges = honours_ranges
    status, log = run(processes, hub, "inspect", REPO, "--json", "--kv-tokens", 64)
    assert status == 0, log
    found = json.JSONDecoder().raw_decode(log, log.index("{"))[0]
    size = sum(len(hub.files[name]) for name in weight_bytes_sent(hub))
    expected = report(EngineSettings(str(folder), kv_tokens=64))
    assert found == expected | {"name": REPO, "path": found["path"], "download_bytes": size}
    assert not honours_ranges or sum(weight_bytes_sent(hub).values()) < size / 5


def test_only_the_model_is_downloaded_from_a_folder_and_only_once(processes, hub, sharded):
    hub.add_folder(sharded)
    others = ("consolidated.safetensors", "original/model.safetensors", "onnx/model.onnx")
    others += ("model-00001-of-00009.safetensors", "._model.safetensors", "tekken.json")
    hub.files |= dict.fromkeys(others, b"not for us")
    assert first_token(processes, hub) == Core(sharded).logits([5, 6, 7])[-1].argmax()
    assert set(hub.sent) == {path.name for path in sharded.iterdir()}
    hub.sent.clear()
    first_token(processes, hub)
    assert not hub.sent


def test_only_the_model_is_downloaded_from_among_its_companions(processes, hub, split):
    parts = {f"Q8_0 [new]/{path.name}": path.read_bytes() for path in split.iterdir()}
    others = ("mtp-Q8_0.gguf", "imatrix.gguf", "eagle3-m-Q4_K_M.gguf")
    hub.files = parts | dict.fromkeys(others, b"not for us")
    assert first_token(processes, hub) == Core(min(split.iterdir())).logits([5, 6, 7])[-1].argmax()
    assert set(hub.sent) == set(parts)
    hub.sent.clear()
    first_token(processes, hub)
    assert not hub.sent


def test_a_gated_model_names_the_token_unless_an_older_copy_is_here(processes, hub, split):
    hub.add_folder(split)
    hub.is_gated = True
    assert "set HF_TOKEN" in run(processes, hub, "serve", "-m", REPO)[1]
    hub.is_gated = False
    token = first_token(processes, hub)
    hub.is_gated, hub.files["README.md"] = True, b"a new revision"
    assert first_token(processes, hub) == token

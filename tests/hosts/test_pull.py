"""`bellpull pull` and `bellpull list`, against a hub on loopback."""

import json

import pytest

from testing.api import Api, C
from tests.engine.test_hub_downloads import run, weight_bytes_sent
from tests.support.hub import REPO, Hub
from tests.support.models import convert


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as started:
        yield started


def test_a_pulled_model_is_listed_with_its_size_and_served_offline(processes, hub, tiny):
    hub.add_folder(tiny)
    size = len(hub.files["model.safetensors"])
    assert "No models" in run(processes, hub, "list")[1]
    status, said = run(processes, hub, "pull", REPO)
    assert (status, f"Downloading {REPO}: {size / 2**20:.1f} MiB" in said) == (0, True)
    hub.sent.clear()
    assert "Downloading" not in run(processes, hub, "pull", REPO)[1]
    assert not weight_bytes_sent(hub)
    (entry,) = json.loads(run(processes, hub, "list", "--json")[1])
    assert (entry["name"], entry["size"], entry["task"]) == (REPO, size, "generate")
    server = processes.bellpull("serve", "-m", REPO, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert Api(server.ready()).ask(C, prompt="a", max_tokens=1)["model"] == REPO


def test_a_model_that_is_pulled_into_a_folder_is_served_from_it(processes, hub, tiny, tmp_path):
    for kind in ("Q8_0", "Q4_0"):
        hub.files[f"m-{kind}.gguf"] = convert(tiny, tmp_path / "m.gguf", kind)[0].read_bytes()
    folder = ("--models-dir", tmp_path / "my models")
    status, said = run(processes, hub, "pull", f"{REPO}:q4_0", *folder)
    assert (status, "it is served as m-Q4_0" in said) == (0, True)
    assert weight_bytes_sent(hub).keys() == {"m-Q4_0.gguf"}
    assert "m-Q4_0" in run(processes, hub, "list", *folder)[1]
    api = Api(processes.bellpull("serve", *folder).ready())
    assert api.ask(C, prompt="a", max_tokens=1)["model"] == "m-Q4_0"


def test_what_cannot_be_served_is_not_pulled(processes, hub, tiny):
    hub.add_folder(tiny)
    config = json.loads(hub.files["config.json"]) | {"model_type": "mamba"}
    hub.files["config.json"] = json.dumps(config).encode()
    for given, cause in ((REPO, "architecture 'mamba'"), (tiny, "on this machine already")):
        status, said = run(processes, hub, "pull", given)
        assert (status, cause in said, weight_bytes_sent(hub)) == (1, True, {})

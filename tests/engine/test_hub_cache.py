"""A model in Hugging Face's cache starts without the hub."""

import socket

import pytest

from bellpull.engine.loading.weights.locate import locate
from bellpull.errors import SetupError
from testing.processes import free_port

SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
TEXTS = ["config.json", "tokenizer.json"]


def cache(hub, files, revision="0" * 40):
    folder = hub / "models--owner--repo" / "snapshots" / revision
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("network", ["refuses", "is silent"])
def test_the_hub_is_asked_once_and_never_again(processes, tiny, tmp_path, network):
    cache(tmp_path / "hub", {path.name: path.read_bytes() for path in tiny.iterdir()})
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = free_port() if network == "refuses" else silent.getsockname()[1]
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{port}"}
        server = processes.bellpull("serve", "-m", "owner/repo", env=env)
        server.ready()
    assert server.log.count("using the cached copy of owner/repo") == 1
    assert "Retrying" not in server.log


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "files", [[SHARDS[0], *TEXTS], [*SHARDS, "config.json"], TEXTS, ["m-00001-of-00002.gguf"]]
)
def test_a_download_that_was_cut_short_is_no_cached_copy(offline, files):
    cache(offline, dict.fromkeys(files, b""))
    with pytest.raises(SetupError, match="hub did not give it"):
        locate("owner/repo")


def test_an_older_revision_serves_while_the_newest_is_incomplete(offline):
    whole = cache(offline, dict.fromkeys([*SHARDS, *TEXTS], b""))
    cache(offline, dict.fromkeys(TEXTS, b""), "1" * 40)
    assert locate("owner/repo").path == whole

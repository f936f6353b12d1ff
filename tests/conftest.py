import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.processes import Processes

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Idle torch threads spin, and would starve the servers under test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Or `--device auto` would move the CPU's tests onto a GPU.
if not os.environ.get("BELLPULL_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_addoption(parser):
    parser.addoption("--full", metavar="PEERS", help="also run the slow checks, with these peers")
    parser.addoption("--seeds", default="0:300", help="the fault simulation's seeds, as FIRST:END")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def peers(request):
    return Path(request.config.getoption("--full"))


@pytest.fixture(scope="session")
def smol():
    """The test model's folder."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def smol_tokenizer(smol):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(smol / "tokenizer.json"))


@pytest.fixture(scope="session")
def smol_gguf(smol, tmp_path_factory):
    """The test model at Q8_0."""
    from tests.support.models import convert

    return convert(smol, tmp_path_factory.mktemp("gguf") / "smol-Q8_0.gguf", "Q8_0")[0]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import write_tiny

    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    from tests.support.models import GRANITE_MOE, write_tiny

    return write_tiny(tmp_path_factory.mktemp("moe"), **GRANITE_MOE)


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started

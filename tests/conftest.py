import gc
import importlib
import os
from pathlib import Path

import pytest
from hypothesis import settings

from testing.processes import Processes
from tests.support.cache import cached_folder, downloaded
from tests.support.texts import MINILM, MS_MARCO

pytest_plugins = ["tests.support.selection"]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Idle threads of torch and NumPy spin, and would starve the servers under test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Or `--device auto` would move the CPU's tests onto a GPU.
if not os.environ.get("BELLPULL_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:300", help="the fault simulation's seeds, as FIRST:END")


def pytest_configure(config):
    Processes.is_thrifty = not config.getoption("--full")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and transformers


@pytest.fixture(scope="session")
def peers(request):
    return Path(request.config.getoption("--peers"))


@pytest.fixture(scope="session")
def smol():
    """The test model's folder."""
    return downloaded(SMOL)


@pytest.fixture(scope="session")
def minilm():
    return downloaded(MINILM)


@pytest.fixture(scope="session")
def ms_marco():
    return downloaded(MS_MARCO)


@pytest.fixture(scope="session")
def smol_tokenizer(smol):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(smol / "tokenizer.json"))


def models():
    """Imported only to make one, since torch and transformers take seconds to load."""
    return importlib.import_module("tests.support.models")


@pytest.fixture(scope="session")
def smol_gguf(smol):
    """The test model at Q8_0."""
    name = "smol-Q8_0.gguf"
    return cached_folder("smol", lambda to: models().convert(smol, to / name, "Q8_0")) / name


@pytest.fixture(scope="session")
def shallow(smol):
    """Its first four layers, for tests that need many tokens and no sense."""
    return cached_folder("shallow", lambda to: models().write_shallow(smol, to)) / "smol.gguf"


@pytest.fixture(scope="session")
def tiny():
    return cached_folder("tiny", lambda to: models().write_tiny(to))


@pytest.fixture(scope="session")
def coder():
    """The tiny model, with Qwen2.5-Coder's markers for filling in the middle."""
    names = ("fim_prefix", "fim_middle", "fim_suffix", "fim_pad", "repo_name", "file_sep")
    markers = [f"<|{name}|>" for name in names]
    return cached_folder("coder", lambda to: models().add_tokens(models().write_tiny(to), markers))


@pytest.fixture(scope="session")
def tiny_moe():
    return cached_folder("moe", lambda to: models().write_tiny(to, **models().GRANITE_MOE))


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session", params=["memory", "nats"])
def bus(request):
    return request.param

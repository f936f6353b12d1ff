import pytest

from testing.api import Api
from testing.processes import Processes


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("e2e")) as processes:
        yield processes


@pytest.fixture(scope="session")
def api(started, bus, smol):
    engine = ("-m", smol, "--alias", "smol", "--quantize", "q8_0", "--batch", 4)
    return Api(started.stack(bus, engine, allocator=("--max-queue", 8)))


@pytest.fixture(scope="session")
def lone(started, smol_gguf):
    """For what does not depend on the bus."""
    return Api(started.stack("memory", ("-m", smol_gguf, "--alias", "smol")))


@pytest.fixture(scope="session")
def parrot(started):
    """It repeats the last message, so a test can have any markup said."""
    return Api(started.parrot("--api-key", "key", "--vision").ready(), "key")

import sys

import pytest

from tests.support.api import Api
from tests.support.processes import Processes


@pytest.fixture(scope="session", params=["memory", "nats"])
def bus(request):
    return request.param


def _server(bus, folder, engine, **more):
    with Processes(folder) as processes:
        yield Api(processes.stack(bus, ("--alias", "smol", *engine), **more))


@pytest.fixture(scope="module")
def api(bus, smol, tmp_path_factory):
    engine = ("-m", smol, "--quantize", "q8_0", "--batch", 4)
    yield from _server(bus, tmp_path_factory.mktemp("api"), engine, allocator=("--max-queue", 8))


@pytest.fixture(scope="module")
def small_pool(bus, smol_gguf, tmp_path_factory):
    engine = ("-m", smol_gguf, "--kv-tokens", 512)
    yield from _server(bus, tmp_path_factory.mktemp("pool"), engine)


@pytest.fixture(scope="session")
def lone(smol_gguf, tmp_path_factory):
    """For what does not depend on the bus."""
    yield from _server("memory", tmp_path_factory.mktemp("lone"), ("-m", smol_gguf))


@pytest.fixture(scope="session")
def parrot(tmp_path_factory):
    """It repeats the last message, so a test can have any markup said."""
    with Processes(tmp_path_factory.mktemp("parrot")) as processes:
        command = (sys.executable, "-m", "tests.support.parrot", "--api-key", "key", "--vision")
        yield Api(processes.start(*command).ready(), "key")

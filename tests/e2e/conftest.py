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

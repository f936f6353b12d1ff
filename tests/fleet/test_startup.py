"""What clients and the monitor hear while there is no model."""

import asyncio

import httpx
import pytest

from bellpull.bus.memory import MemoryBus
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.host.service import Host
from bellpull.engine.host.source import ModelSource
from bellpull.errors import SetupError
from bellpull.gateway.http.app import make_app
from bellpull.gateway.service import Gateway
from bellpull.gateway.settings import GatewaySettings
from testing.api import Api, C
from testing.processes import wait_for
from tests.support.simulation import World, shared_tracing, simulate


def test_a_mistyped_model_is_not_called_loading(processes):
    on_nats = ("--nats", processes.nats().address)
    gateway = processes.bellpull("gateway", *on_nats)
    gateway.says("connected to NATS")
    assert processes.bellpull("engine", *on_nats, "-m", "/secret/absent.gguf").popen.wait(60) == 1
    api = Api(gateway.url)
    wait_for(lambda: "absent.gguf does not exist" in api.get("/pages/state")["problem"], "a cause")
    refusal, health = api.post(C, prompt="a"), api.http.get("/health")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "no_engine")
    for response in (refusal, health):
        assert "no engine is running: the last one could not load" in response.text
        assert "secret" not in response.text


def test_only_an_engine_that_may_yet_succeed_is_called_loading():
    async def run():
        bus = MemoryBus()
        gateway = Gateway(bus, shared_tracing(), GatewaySettings())

        async def code_while_loading(model, seconds):
            loading = asyncio.Future()
            host = Host(bus, shared_tracing(), [ModelSource(model, lambda *_: loading)])
            running = asyncio.create_task(host.run())
            await asyncio.sleep(seconds)
            code = gateway.catalog.why_no_model().code
            loading.set_exception(SetupError("no such model"))
            with pytest.raises(SetupError):
                await running
            host.close()
            return code

        assert gateway.catalog.why_no_model().code == "no_engine"
        assert await code_while_loading("typo", 1) == "loading"
        await asyncio.sleep(60)
        assert await code_while_loading("typo", 1) == "no_engine"
        assert await code_while_loading("right", 1) == "loading"
        # A download that was cut once, and is now well on its way.
        assert await code_while_loading("right", 120) == "loading"

    simulate(run())


def test_a_new_gateway_answers_only_once_it_knows_every_model():
    async def run():
        world = World(0)
        world.engine(SchedulerConfig(1, 1, 1))
        world.allocator()
        await asyncio.sleep(1.1)
        transport = httpx.ASGITransport(make_app(world.gateway().service))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            assert (await client.get("/health")).status_code == 503
            assert len((await client.get("/v1/models")).json()["data"]) == 1

    simulate(run())

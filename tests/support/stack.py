"""All three services on the test's own event loop, with no process and no socket."""

import asyncio
import contextlib

import httpx
from fastapi.routing import iter_route_contexts

from bellpull.allocator.policy import SlotPolicy
from bellpull.allocator.service import Allocator
from bellpull.bus.memory import MemoryBus
from bellpull.engine.loading.loader import load
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.service import Engine
from bellpull.gateway.http.app import make_app
from bellpull.gateway.service import Gateway
from bellpull.gateway.settings import GatewaySettings
from tests.support.simulation import shared_tracing


async def until(look):
    async with asyncio.timeout(120):
        while not look():
            await asyncio.sleep(0.01)


def routes_of(gateway):
    """Pairs of a method and a path, of those that /openapi.json leaves out too."""
    routes = iter_route_contexts(make_app(gateway).routes)
    return {(method, route.path_format) for route in routes for method in route.methods or ()}


class Client(httpx.AsyncClient):
    def __init__(self, gateway):
        super().__init__(transport=httpx.ASGITransport(make_app(gateway)), base_url="http://test")
        self.gateway = gateway

    async def ask(self, path, headers=None, **body):
        response = await self.post(path, json=body, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()

    async def refusal(self, path, **body):
        response = await self.post(path, json=body)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]


@contextlib.asynccontextmanager
async def stack(model, slots=8, flags=None, **settings):
    """`model` is a folder, or one that is loaded already. `flags` are the engine's."""
    bus, tracing = MemoryBus(), shared_tracing()
    engine = Engine(bus, tracing)
    allocator = Allocator(bus, tracing, SlotPolicy.SPREAD, 256)
    gateway = Gateway(bus, tracing, GatewaySettings(is_alone=True, **settings))
    try:
        if not hasattr(model, "card"):
            usual = {"batch": slots, "threads": 1, "kv_tokens": 8192, "draft_max": 0}
            model = load(EngineSettings(str(model), **usual | (flags or {})), lambda share: None)
        engine.serve(model)
        await until(lambda: not gateway.problem())
        async with Client(gateway) as client:
            yield client
    finally:
        for service in (gateway, allocator, engine):
            service.close()

"""Real models in a host whose free memory the test decides."""

import asyncio
import contextlib
import gc

import pytest

from bellpull.allocator.policy import SlotPolicy
from bellpull.allocator.service import Allocator
from bellpull.bus.memory import MemoryBus
from bellpull.cli.model_sources import ModelSources
from bellpull.cli.options import CommonFlags, EngineFlags
from bellpull.engine.host import policy
from bellpull.engine.host.service import Host
from bellpull.engine.loading import machine
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.gateway.service import Gateway
from bellpull.gateway.settings import GatewaySettings
from testing.api import C
from tests.support.simulation import shared_tracing
from tests.support.stack import Client, until

BODY = {"prompt": "a", "max_tokens": 2}
MIB = 1 << 20


@pytest.fixture
async def served(tmp_path, shallow, smol, monkeypatch):
    """There is memory for two of a, b and c, and never for `large`."""
    for name in "abc":
        (tmp_path / f"{name}.gguf").symlink_to(shallow)
    (tmp_path / "large").symlink_to(smol)
    bus, tracing = MemoryBus(), shared_tracing()
    gateway = Gateway(bus, tracing, GatewaySettings(is_alone=True))

    def free_memory():
        return 128 * MIB - sum(offer.memory_bytes for offer in gateway.fleet.offers.values())

    monkeypatch.setattr(machine, "free_memory", free_memory)
    monkeypatch.setattr(machine, "is_memory_short", lambda: False)
    monkeypatch.setattr(policy, "IDLE_S", 0.05)
    async with contextlib.AsyncExitStack() as closing:
        flags = EngineFlags(models_dir=tmp_path, threads=1, ctx_size=256, batch=2)
        sources = ModelSources(flags, CommonFlags(), bus, closing)
        host = Host(bus, tracing, sources.named, sources.scan)
        for service in (gateway, host, Allocator(bus, tracing, SlotPolicy.SPREAD, 256)):
            closing.callback(service.close)
        closing.callback(asyncio.create_task(host.run()).cancel)
        await until(lambda: not gateway.problem())
        yield await closing.enter_async_context(Client(gateway))


def loaded(client):
    return {m.name for m in client.gateway.catalog.listed if m.state == "loaded"}


def models_in_memory():
    return sum(type(thing) is LoadedModel for thing in gc.get_objects())


async def test_the_least_recently_used_makes_room_and_is_freed(served):
    gc.collect()
    before = models_in_memory()
    for name in "abac":
        await served.ask(C, model=name, **BODY)
    assert loaded(served) == {"a", "c"}
    assert models_in_memory() == before + 2


async def test_a_model_that_can_never_fit_is_refused_and_evicts_none(served):
    await served.ask(C, model="a", **BODY)
    refused = await served.post(C, json={"model": "large", **BODY})
    assert (refused.status_code, "does not fit in memory" in refused.text) == (503, True)
    assert loaded(served) == {"a"}


async def test_idle_models_leave_when_another_program_needs_the_memory(served, monkeypatch):
    for name in "ba":
        await served.ask(C, model=name, **BODY)
    monkeypatch.setattr(machine, "is_memory_short", lambda: True)
    await until(lambda: loaded(served) == {"a"})

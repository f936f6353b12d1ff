"""Runs some of the services in this process, until a signal ends them.

Each service is imported only if it is wanted, and the engine first, so that its weights load
while Python is still importing the gateway.
"""

import asyncio
import contextlib
import gc
import ipaddress
import json
import logging
import shlex
import signal
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bellpull.cli.connections import make_bus, open_store
from bellpull.cli.options import AllocatorFlags, CommonFlags, GatewayFlags, listed
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.stage.settings import StageSettings
from bellpull.engine.store.base import Store
from bellpull.errors import SetupError
from bellpull.telemetry.tracing import Tracing, service_name
from bellpull_schemas import subjects

if TYPE_CHECKING:
    from bellpull.engine.loading.loaded_model import LoadedModel
    from bellpull.gateway.settings import GatewaySettings

# Ctrl-C is somebody at a keyboard, who will not wait for a drain.
INTERRUPT_DRAIN_S = 0.5

log = logging.getLogger(__name__)


def welcome(url: str, model: str, settings: "GatewaySettings") -> str:
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "temperature": 0}
    has_keys = settings.api_keys or settings.admin_keys or settings.key_file
    key = "-H 'Authorization: Bearer YOUR_KEY' " if has_keys else ""
    pages = f"Chat at {url}/ and watch it work at {url}/monitor\n" if settings.has_pages else ""
    return (
        f"Bellpull is serving {model} at {url}\n{pages}Try:\n"
        f"  curl {url}/v1/chat/completions {key}-d {shlex.quote(json.dumps(body))}"
    )


class ServiceHost:
    def __init__(self, flags: CommonFlags) -> None:
        self._flags = flags
        self._bus = make_bus(flags)
        self._closing = contextlib.AsyncExitStack()
        self._closing.push_async_callback(self._bus.close)
        self._drains: list[Callable[[float], Awaitable[None]]] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._is_loading = False
        self._model_file = ""
        self._is_halted: Callable[[], bool] = lambda: False
        if flags.health_file:
            self._watch(self._show_health(flags.health_file))

    async def _show_health(self, path: Path) -> None:
        """A health check removes the file, and so fails once this loop stops making it anew."""
        while True:
            await asyncio.sleep(1)
            try:
                if self._bus.is_connected and not self._is_loading and not self._is_halted():
                    path.touch()
            except OSError as error:
                log.warning("cannot write --health-file: %s", error)

    def _tracing(self, service: str) -> Tracing:
        tracing = Tracing(service)
        self._closing.callback(tracing.close)
        return tracing

    def _watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work` as a task. If it raises, the process ends."""
        self._tasks.append(asyncio.create_task(work))

    def add_engine(self, settings: EngineSettings) -> None:
        from bellpull.cli.loading import load_with_remote_stages, start_loading
        from bellpull.engine.executor.remote import RemoteExecutor
        from bellpull.engine.loading.devices import names_remote
        from bellpull.engine.loading.remote import RemoteLoader

        if settings.model.lower().endswith(".gguf"):
            self._model_file = Path(settings.model).name
        if settings.trim_stage_weights:
            log.info("--trim-stage-weights changes nothing: a stage holds only its own layers")
        if store := open_store(settings, self._flags):
            self._closing.push_async_callback(store.close)
        if not names_remote(settings.device):
            loading = asyncio.wrap_future(start_loading(settings))
            self.add_loaded_engine(settings.model, loading, store)
            return
        if not listed(self._flags.nats):
            raise SetupError("a `remote` in --device is reached over NATS; give --nats URL")
        engine = subjects.new_id("engine")
        executor = RemoteExecutor(self._bus, engine)
        self._closing.callback(executor.roster.close)  # for an engine that never came to serve
        loader = RemoteLoader(settings, executor)
        self.add_loaded_engine(
            *(settings.model, load_with_remote_stages(loader), store),
            *(engine, lambda: loader.waits_for()),
        )

    def add_loaded_engine(
        self,
        model: str,
        loading: "Awaitable[LoadedModel]",
        store: Store | None = None,
        engine_id: str | None = None,
        waits_for: Callable[[], str] = str,
    ) -> None:
        from bellpull.engine.loading.startup import announced
        from bellpull.engine.service import Engine

        engine = Engine(self._bus, self._tracing("engine"), engine_id)
        self._closing.callback(engine.close)
        self._drains.append(engine.drain)
        self._is_loading, self._is_halted = True, lambda: engine.is_halted

        async def serve() -> None:
            engine.serve(await announced(self._bus, model, loading, waits_for), store)
            self._is_loading = False
            gc.freeze()  # or each full collection would walk all the imported modules, mid-stream
            raise SetupError(f"the engine failed: {await engine.failure}")

        self._watch(serve())

    def add_stages(self, settings: StageSettings) -> None:
        from bellpull.engine.stage.device import open_devices, places
        from bellpull.engine.stage.service import Stage

        found = places(settings)
        stages = [Stage(self._bus, service_name("stage")) for _ in found]
        for stage in stages:
            self._closing.callback(stage.close)
        self._is_loading, self._is_halted = True, lambda: any(stage.is_hung for stage in stages)

        async def drain(timeout_s: float) -> None:
            await asyncio.gather(*(stage.drain(timeout_s) for stage in stages))

        async def serve() -> None:
            opening = ThreadPoolExecutor(1).submit(open_devices, settings, found)
            for stage, device in zip(stages, await asyncio.wrap_future(opening), strict=True):
                stage.serve(device)
            self._is_loading = False
            gc.freeze()
            for failure in asyncio.as_completed([stage.failure for stage in stages]):
                raise SetupError(f"the stage failed: {await failure}")

        self._drains.append(drain)
        self._watch(serve())

    def add_allocator(self, flags: AllocatorFlags) -> None:
        from bellpull.allocator.service import Allocator

        tracing = self._tracing("allocator")
        allocator = Allocator(self._bus, tracing, flags.slot_policy, flags.max_queue)
        self._closing.callback(allocator.close)

    def add_gateway(self, flags: GatewayFlags, is_alone: bool) -> None:
        """`is_alone` says that no other model can ever join."""
        from bellpull.cli.gateway_settings import settings_from
        from bellpull.gateway.http.server import HttpServer, listen_on_all
        from bellpull.gateway.service import Gateway

        listeners = listen_on_all(listed([flags.host]), flags.port)
        is_loopback = all(ipaddress.ip_address(s.getsockname()[0]).is_loopback for s in listeners)
        settings = settings_from(flags, is_alone, is_loopback)
        if is_alone:
            settings = replace(settings, model_file=self._model_file)
        gateway = Gateway(self._bus, self._tracing("gateway"), settings)
        server = HttpServer(gateway, *listeners)
        self._closing.callback(gateway.close)
        self._closing.push_async_callback(server.close)
        # The gateway drains before the engine, which must still take what it has queued.
        self._drains.insert(0, server.drain)

        async def announce() -> None:
            print(f"Listening on {server.url}", flush=True)
            while gateway.problem():
                if is_alone and gateway.catalog.broken:
                    raise SetupError(next(iter(gateway.catalog.broken.values())))
                await asyncio.sleep(0.02)
            gc.freeze()
            print(welcome(server.url, gateway.catalog.served()[0].name, settings), flush=True)

        self._watch(announce())
        if settings.key_file:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.keys.reload_now)
            self._watch(gateway.keys.follow_file())

    async def run(self) -> None:
        """The first signal drains, and a second one cuts that short."""
        loop = asyncio.get_running_loop()
        signals: asyncio.Queue[int] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, signals.put_nowait, number)
        self._bus.open()

        async def drain(number: int) -> None:
            timeout_s = self._flags.drain if number == signal.SIGTERM else INTERRUPT_DRAIN_S
            deadline = loop.time() + timeout_s
            for drain_one in self._drains:
                await drain_one(max(0.0, deadline - loop.time()))

        async def until_drained() -> None:
            draining = asyncio.create_task(drain(await signals.get()))
            second = asyncio.create_task(signals.get())
            await asyncio.wait([draining, second], return_when=asyncio.FIRST_COMPLETED)
            draining.cancel()
            second.cancel()

        ending = asyncio.create_task(until_drained())
        pending = {ending, *self._tasks}
        async with self._closing:
            try:
                while not ending.done():
                    done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                    for task in done:
                        task.result()
            finally:
                for task in pending:
                    task.cancel()

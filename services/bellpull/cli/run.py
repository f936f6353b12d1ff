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

from bellpull.cli.connections import make_bus
from bellpull.cli.options import AllocatorFlags, CommonFlags, EngineFlags, GatewayFlags, listed
from bellpull.engine.stage.settings import StageSettings
from bellpull.errors import SetupError
from bellpull.telemetry.tracing import Tracing, service_name

if TYPE_CHECKING:
    from bellpull.engine.host.service import Scan
    from bellpull.engine.host.source import ModelSource
    from bellpull.gateway.listings import Listing
    from bellpull.gateway.settings import GatewaySettings

# Ctrl-C is somebody at a keyboard, who will not wait for a drain.
INTERRUPT_DRAIN_S = 0.5
MOST_NAMED = 5
QUESTION = "Why is the sky blue?"
EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0},
    ),
    "embed": ("/v1/embeddings", {"input": QUESTION}),
    "rerank": ("/v1/rerank", {"query": QUESTION, "documents": ["Air scatters light.", "Hello."]}),
}

log = logging.getLogger(__name__)


def welcome(url: str, models: "list[Listing]", settings: "GatewaySettings") -> str:
    first = min(models, key=lambda model: (model.task != "generate", model.state != "loaded"))
    route, body = EXAMPLES[first.task or "generate"]
    if len(models) > 1:
        body = {"model": first.name, **body}
    names = ", ".join(model.name for model in models[:MOST_NAMED])
    names += f" and {len(models) - MOST_NAMED} more" * (len(models) > MOST_NAMED)
    has_keys = settings.api_keys or settings.admin_keys or settings.key_file
    key = "-H 'Authorization: Bearer YOUR_KEY' " if has_keys else ""
    pages = f"Chat at {url}/ and watch it work at {url}/monitor\n" if settings.has_pages else ""
    return (
        f"Bellpull is serving {names} at {url}\n{pages}Try:\n"
        f"  curl {url}{route} {key}-d {shlex.quote(json.dumps(body))}"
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
        self._model_files: dict[str, str] = {}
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

    def add_engine(self, flags: EngineFlags) -> None:
        from bellpull.cli.model_sources import ModelSources

        sources = ModelSources(flags, self._flags, self._bus, self._closing)
        for model in flags.models or ():
            if model.lower().endswith(".gguf") and len(flags.models or ()) == 1:
                self._model_files[sources.named[0].name] = Path(model).name
        self.add_host(sources.named, sources.scan if flags.models_dir else None, flags.models_max)

    def add_host(
        self, sources: "list[ModelSource]", scan: "Scan | None" = None, most_residents: int = 0
    ) -> None:
        from bellpull.engine.host.service import Host

        host = Host(self._bus, self._tracing("engine"), sources, scan, most_residents)
        self._closing.callback(host.close)
        self._drains.append(host.drain)
        self._is_halted = lambda: host.is_starting or host.is_halted
        self._watch(host.run())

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
        """`is_alone` says that no other process can ever join."""
        from bellpull.cli.gateway_settings import settings_from
        from bellpull.gateway.http.server import HttpServer, listen_on_all
        from bellpull.gateway.service import Gateway

        listeners = listen_on_all(listed([flags.host]), flags.port)
        is_loopback = all(ipaddress.ip_address(s.getsockname()[0]).is_loopback for s in listeners)
        settings = settings_from(flags, is_alone, is_loopback)
        if is_alone:
            settings = replace(settings, model_files=self._model_files)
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
            print(welcome(server.url, gateway.catalog.listed, settings), flush=True)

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

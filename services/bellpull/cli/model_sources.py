"""Makes what a host needs to load each model: its threads, its store and its remote stages."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from bellpull.bus.base import Bus
from bellpull.cli.connections import open_store
from bellpull.cli.loading import load_showing_progress, load_with_remote_stages
from bellpull.cli.model_flags import ChosenModel, chosen, named_models
from bellpull.cli.options import CommonFlags, EngineFlags, listed
from bellpull.engine.executor.remote import RemoteExecutor
from bellpull.engine.host.source import ModelSource, Need
from bellpull.engine.loading.card import with_template
from bellpull.engine.loading.devices import names_remote
from bellpull.engine.loading.facts import facts_of
from bellpull.engine.loading.folders import models_under, version_of
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.loading.plan import open_headers, plan_loading
from bellpull.engine.loading.remote import RemoteLoader
from bellpull.engine.loading.room import Room
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.lora import adapter_name
from bellpull.engine.store.base import Store
from bellpull.errors import SetupError

# Rather than give a model a smaller KV pool than this, or than its context, others are unloaded.
USEFUL_KV_TOKENS = 8192

T = TypeVar("T")

log = logging.getLogger(__name__)


def _in_thread(work: Callable[[], T]) -> Awaitable[T]:
    # Not on the event loop's executor, because then Ctrl-C would have to wait for a download.
    thread = ThreadPoolExecutor(1)
    running = thread.submit(work)
    thread.shutdown(wait=False)
    return asyncio.wrap_future(running)


def _need(settings: EngineSettings, room: Room) -> Need:
    c = plan_loading(settings, room).capacity
    has_pool = c.kv_tokens >= min(c.context, settings.kv_tokens or USEFUL_KV_TOKENS)
    is_roomy = has_pool and not c.problem and not c.is_fallback
    # After a fallback, what is missing is another device's memory than unloading would free.
    return Need(c.footprint, c.problem, 0 if c.is_fallback else c.missing_bytes, is_roomy)


async def _with_template(loading: Awaitable[LoadedModel], template: str) -> LoadedModel:
    model = await loading
    return replace(model, card=with_template(model.card, template))


class ModelSources:
    def __init__(
        self, flags: EngineFlags, common: CommonFlags, bus: Bus, closing: contextlib.AsyncExitStack
    ) -> None:
        self._flags = flags
        self._common = common
        self._bus = bus
        self._closing = closing
        self._stores: dict[tuple[str | None, str | None], Store | None] = {}
        self._templates: dict[Path, str | None] = {}
        self.named = [self._source(model) for model in named_models(flags)]
        if flags.trim_stage_weights:
            log.info("--trim-stage-weights changes nothing: a stage holds only its own layers")

    async def scan(self) -> list[ModelSource]:
        assert self._flags.models_dir
        folder = Path(self._flags.models_dir).expanduser()
        found = await _in_thread(
            lambda: [(name, path, version_of(path)) for name, path in models_under(folder).items()]
        )
        return [
            replace(self._source(chosen(self._flags, name, str(path), False)), version=version)
            for name, path, version in found
        ]

    def _store(self, settings: EngineSettings) -> Store | None:
        """Models share a store, and so its limit. A page's key names its model."""
        if (place := (settings.cache_dir, settings.cache_bucket)) not in self._stores:
            self._stores[place] = store = open_store(settings, self._common)
            if store:
                self._closing.push_async_callback(store.close)
        return self._stores[place]

    def _template(self, path: Path | None) -> str | None:
        if path and path not in self._templates:
            from bellpull.cli.gateway_settings import checked_template

            self._templates[path] = checked_template(path)
        return self._templates[path] if path else None

    def _source(self, model: ChosenModel) -> ModelSource:
        settings, template = model.settings, self._template(model.template_file)
        is_remote = names_remote(settings.device)
        if is_remote and not listed(self._common.nats):
            raise SetupError("a `remote` in --device is reached over NATS; give --nats URL")
        if model.name in (adapters := [adapter_name(path) for path in settings.lora or ()]):
            raise SetupError(f"an adapter has its model's name, {model.name!r}; rename it")

        def load(room: Room, engine: str) -> Awaitable[LoadedModel]:
            loading: Awaitable[LoadedModel]
            if is_remote:
                executor = RemoteExecutor(self._bus, engine)
                self._closing.callback(executor.roster.close)  # if the engine never comes to serve
                loader = RemoteLoader(settings, executor, room)
                source.waits_for = lambda: loader.waits_for()
                loading = load_with_remote_stages(loader)
            else:
                loading = _in_thread(partial(load_showing_progress, settings, room))
            return _with_template(loading, template) if template else loading

        source = ModelSource(
            model.name,
            load,
            size_up=lambda room: _in_thread(partial(_need, settings, room)),
            read_facts=lambda: _in_thread(lambda: facts_of(open_headers(settings))),
            is_pinned=model.is_pinned,
            adapters=adapters,
            store=self._store(settings),
        )
        return source

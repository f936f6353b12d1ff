"""One device that a stage offers: what it is, and the loading of layers onto it."""

import asyncio
import os
import socket
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from bellpull import _core
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading import devices, machine
from bellpull.engine.loading.loader import threads_of
from bellpull.engine.loading.parts import explaining_load_errors
from bellpull.engine.loading.pipelines import PipelineLoader, warmed_up
from bellpull.engine.loading.plan import ModelFiles, open_and_download
from bellpull.engine.loading.speed import sample_s
from bellpull.engine.loading.stages import StageLayout, lay_out
from bellpull.engine.stage.service import LoadedLayers
from bellpull.engine.stage.settings import StageSettings
from bellpull_schemas.stages import Hardware, Layers, StageOffer


def places(settings: StageSettings) -> list[StageLayout]:
    """One for each device to offer. Their layers mean nothing yet."""
    found = devices.offered(settings.device, settings.kernels)
    threads = settings.threads if settings.threads > 0 else machine.default_threads()
    return lay_out([0] * (len(found) - 1), 0, threads, os.sched_getaffinity(0), found)


class RealDevice:
    """A StageDevice."""

    def __init__(
        self, files: ModelFiles, digest: str, place: StageLayout, sharers: int, is_fixed: bool
    ) -> None:
        self._share = _core.ThreadShare()
        self.threads = threads_of([place], is_fixed, self._share)
        self.loaded_share = 0.0
        self._files = files
        self._digest = digest
        self._place = place
        self._sharers = sharers  # the stages of this process that have the same device
        self._thread = ThreadPoolExecutor(1)
        weights, device = files.weights, place.device
        matrix_bytes = {
            devices.matrix_key(m.tensor, weights.held_as(m)): weights.held_bytes(device, m)
            for m in weights.matrices
        }
        self._hardware = Hardware(
            *(place.place, device.numerics, 0, sample_s(weights, place)),
            *(device.is_gpu, matrix_bytes, device.cached_numerics),
        )

    def offer(self, stage: str, service: str) -> StageOffer:
        free_bytes = self._place.device.free_bytes() // self._sharers
        return StageOffer(
            *(stage, socket.gethostname(), service, self._files.name, self._digest),
            *(_core.KERNEL_VERSION, replace(self._hardware, free_bytes=free_bytes)),
            adapters=list(self._files.weights.adapters.numbered),
        )

    def is_memory_short(self) -> bool:
        return not self._place.device.is_gpu and machine.is_memory_short()

    async def load(self, layers: Layers) -> LoadedLayers:
        return await asyncio.wrap_future(self._thread.submit(self._load, layers))

    def _note_progress(self, share: float) -> None:
        self.loaded_share = share

    def _load(self, layers: Layers) -> LoadedLayers:
        weights = self._files.weights
        loader = PipelineLoader(layers.cache_type, self._share, layers.context, layers.drafts)
        stages = [self._place._replace(first=layers.first, end=layers.end)]
        pools = PoolSizes(layers.pages, sliding_pages=layers.sliding_pages, states=layers.states)
        with explaining_load_errors(self._files), loader.given_up_on_error():
            pipeline = loader.start(weights, stages, pools, [layers.expert_slots])
            loader.wait(self._note_progress)
            self._files.check_unchanged()
        executor, warm_up = warmed_up(pipeline, weights.model, stages)
        return LoadedLayers(executor, warm_up, layers.end == len(weights.model.layers))


def open_devices(settings: StageSettings, found: list[StageLayout]) -> list[RealDevice]:
    files = open_and_download(
        settings.model, settings.quantize, settings.pooling, settings.lora or ()
    )
    with explaining_load_errors(files):
        digest, opened = files.identity(files.vocabulary()).digest, []
        for place in found:
            sharers = sum(other.device == place.device for other in found)
            is_fixed = settings.threads > 0 or sharers > 1
            opened.append(RealDevice(files, digest, place, sharers, is_fixed))
    return opened

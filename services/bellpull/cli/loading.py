"""Loads a model on a thread, and shows the progress."""

import logging
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing

from rich.console import Console
from rich.progress import Progress

from bellpull.cli.options import EngineFlags
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.loading.loader import load
from bellpull.engine.loading.settings import EngineSettings

LOG_EVERY_S = 2.0

log = logging.getLogger(__name__)


class _Display:
    """A bar on a terminal, and now and then a line anywhere else."""

    def __init__(self) -> None:
        self._bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
        self._task = self._bar.add_task("loading weights", total=1.0)
        self._logged = float("-inf")

    def show(self, share: float) -> None:
        if sys.stderr.isatty():
            self._bar.start()
            self._bar.update(self._task, completed=share, refresh=True)
        elif time.monotonic() - self._logged > LOG_EVERY_S:
            self._logged = time.monotonic()
            log.info("loading weights: %.0f%%", share * 100)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def engine_settings(flags: EngineFlags) -> EngineSettings:
    return EngineSettings(
        model=flags.model,
        alias=flags.alias,
        slots=flags.batch,
        groups=flags.batch_groups,
        layer_split=flags.layer_split,
        regroup=flags.regroup,
        context=flags.ctx_size or None,
        kv_tokens=flags.kv_tokens,
        moe_cache_mib=flags.moe_cache_mib,
        window_tokens=flags.window_tokens,
        threads=flags.threads if flags.threads > 0 else None,
        quantize=flags.quantize and flags.quantize.value,
        kernels=flags.kernels and flags.kernels.value,
        cache_type=flags.cache_type.value,
        device=flags.device,
        cpu_moe=flags.cpu_moe,
        draft_model=flags.model_draft,
        most_drafts=flags.draft_max,
    )


def start_loading(flags: EngineFlags) -> Future[LoadedModel]:
    if flags.trim_stage_weights:
        log.info("--trim-stage-weights changes nothing: a stage always holds only its own layers")
    settings = engine_settings(flags)
    loaded: Future[LoadedModel] = Future()
    loaded.set_running_or_notify_cancel()

    def work() -> None:
        try:
            with closing(_Display()) as display:
                model = load(settings, display.show)
            loaded.set_result(model)
        except BaseException as error:
            loaded.set_exception(error)

    # A daemon, so that Ctrl-C need not wait for a download.
    threading.Thread(target=work, daemon=True).start()
    return loaded

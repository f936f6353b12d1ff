"""Loads a model, and shows the progress."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.loading.loader import load
from bellpull.engine.loading.remote import RemoteLoader
from bellpull.engine.loading.room import Room
from bellpull.engine.loading.settings import EngineSettings

LOG_EVERY_S = 2.0

log = logging.getLogger(__name__)


@contextmanager
def _progress_shown() -> Iterator[Callable[[float], None]]:
    """Shows a bar on a terminal, and logs a line now and then anywhere else."""
    bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
    task = bar.add_task("loading weights", total=1.0)
    logged = float("-inf")

    def show(share: float) -> None:
        nonlocal logged
        if sys.stderr.isatty():
            bar.start()  # no sooner, since a download draws bars of its own
            bar.update(task, completed=share, refresh=True)
        elif time.monotonic() - logged > LOG_EVERY_S:
            logged = time.monotonic()
            log.info("loading weights: %.0f%%", share * 100)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


def load_showing_progress(settings: EngineSettings, room: Room) -> LoadedModel:
    with _progress_shown() as show:
        return load(settings, show, room)


async def load_with_remote_stages(loader: RemoteLoader) -> LoadedModel:
    with _progress_shown() as show:
        return await loader.load(show)

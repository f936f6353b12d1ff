"""Finds the models under a folder, by their files' names."""

import logging
from collections.abc import Iterator
from pathlib import Path

from bellpull.engine.loading.weights.choice import (
    gguf_models,
    model_name,
    one_copy,
    safetensors_weights,
)
from bellpull.errors import SetupError

DEPTH = 3  # as in PUBLISHER/REPOSITORY/TYPE/FILE.gguf
MAX_MODELS = 1024

log = logging.getLogger(__name__)


def _walk(root: Path, folder: Path, depth: int) -> Iterator[tuple[str, Path]]:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [entry.name for entry in entries if entry.is_file()]
    if "config.json" in files and safetensors_weights(files):
        yield folder.relative_to(root).as_posix() if depth else root.resolve().name, folder
        return
    by_model: dict[str, list[str]] = {}
    for file in gguf_models(files):
        by_model.setdefault(model_name(file), []).append(file)
    for name, parts in by_model.items():
        # As in llama-server, a folder with one model gives it its name.
        yield folder.name if depth == 1 == len(by_model) else name, folder / one_copy(parts)[0]
    for entry in entries:
        if depth < DEPTH and entry.is_dir():
            try:
                yield from _walk(root, entry, depth + 1)
            except OSError as error:  # as for lost+found
                log.debug("no models are read from %s: %s", entry, error)


def models_under(folder: Path) -> dict[str, Path]:
    """By name. Where two have one name, the second gets its path from the folder."""
    found: dict[str, Path] = {}
    try:
        for name, path in _walk(folder, folder, 0):
            found[path.relative_to(folder).as_posix() if name in found else name] = path
            if len(found) > MAX_MODELS:
                raise SetupError(f"{folder} has over {MAX_MODELS} models; give --models-dir fewer")
    except OSError as error:
        raise SetupError(f"cannot read --models-dir: {error}") from None
    return found


def version_of(model: Path) -> tuple[tuple[str, int, int], ...]:
    """It changes when any of the model's files does, as while one is being copied."""
    folder, stem = (model, "") if model.is_dir() else (model.parent, model_name(model.name))
    try:
        own = ((file.name, file.stat()) for file in folder.iterdir() if file.name.startswith(stem))
        return tuple(sorted((name, status.st_size, status.st_mtime_ns) for name, status in own))
    except OSError:
        return ()

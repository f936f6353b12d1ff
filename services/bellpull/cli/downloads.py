"""`bellpull pull` and `bellpull list`: the models that are on this machine's disks."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bellpull.cli.terminal import size_text
from bellpull.engine.loading.facts import facts_of
from bellpull.engine.loading.folders import models_under
from bellpull.engine.loading.plan import open_headers
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.choice import model_name
from bellpull.engine.loading.weights.hub import cached_models, download_into
from bellpull.engine.loading.weights.locate import hub_id, locate, on_this_machine
from bellpull.errors import SetupError

HUB_CACHE = "hub cache"


def pull(model: str, models_dir: str | None) -> None:
    """What could not be served is refused before its weights are downloaded."""
    if on_this_machine(model):
        raise SetupError(f"{model} is on this machine already; `bellpull pull` takes a hub id")
    (repo, quant), files = hub_id(model), open_headers(EngineSettings(model))
    if files.download_bytes:
        print(f"Downloading {repo}: {size_text(files.download_bytes)}", file=sys.stderr)
    size, with_mmproj = size_text(facts_of(files).file_bytes), files.tower is not None
    if not models_dir:
        locate(model, with_mmproj)
        print(f"{repo}, {size}, is in the hub's cache. Serve it with -m {model.strip()}")
        return
    path = download_into(folder := Path(models_dir).expanduser(), repo, quant, with_mmproj)
    name = next((name for name, found in models_under(folder).items() if found == path), repo)
    print(f"{repo}, {size}, is in {path}. With --models-dir it is served as {name}")
    if quant and path.is_dir():
        print(f"It has no GGUF file of that type, so serve it with --quantize {quant.lower()}")


def _entry(name: str, path: Path, where: str) -> dict[str, Any]:
    entry = {"name": name, "where": where, "path": str(path)}
    try:
        facts = facts_of(open_headers(EngineSettings(str(path))))
    except SetupError as error:
        return entry | {"problem": str(error)}
    sizes = {"parameters": facts.parameters, "size": facts.file_bytes}
    return entry | {"task": facts.task, "family": facts.family, "type": facts.type} | sizes


def on_disk(models_dir: str | None) -> Iterator[dict[str, Any]]:
    for name, path in models_under(Path(models_dir).expanduser()).items() if models_dir else ():
        yield _entry(name, path, "--models-dir")
    for repo, path in cached_models():
        quant = "" if path.is_dir() else ":" + re.split(r"[-.]", model_name(path.name))[-1]
        # Other programs keep their models in this cache too.
        if "problem" not in (entry := _entry(repo + quant, path, HUB_CACHE)):
            yield entry

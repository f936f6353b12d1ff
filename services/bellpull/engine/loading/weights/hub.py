"""Finds a model on the Hugging Face hub or in its cache, and downloads the weights last of all.

The hub's client is imported late, because a local model should not wait for it.
"""

import contextlib
import glob
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from bellpull.engine.loading.weights.checkpoint import WeightsFile
from bellpull.engine.loading.weights.choice import choose_weights
from bellpull.engine.loading.weights.folder import INDEX, TOKENIZER_FILES, read_config, shards_of
from bellpull.engine.loading.weights.hub_file import TIMEOUT_S, HubFile, not_given
from bellpull.engine.loading.weights.tokenizer_config import TEMPLATE_FILES
from bellpull.engine.models import check_config
from bellpull.errors import SetupError

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

HUB_WAIT_S = 2.0  # for the hub's answer, before a cached model is used without it
PARALLEL_HEADERS = 8
_SETTINGS_FILES = {
    "config.json",
    "adapter_config.json",  # to be refused, as in a local folder
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.json",
    *TEMPLATE_FILES.values(),
    "preprocessor_config.json",
    "processor_config.json",
    INDEX,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """A model whose weights are not here yet."""

    repo: str
    path: Path  # a folder that has the other files, or the name of a GGUF file
    weights: dict[Path, WeightsFile]  # by the paths under which `path` leads to them
    files: list[str]  # as the repository names them, the weights first
    older: Path | None  # a cached revision, in case the hub fails

    @property
    def size(self) -> int:
        return sum(file.size for file in self.weights.values())

    def run(self) -> Path:
        log.info("downloading %s: %d MiB", self.repo, self.size >> 20)
        try:
            return _model_path(_fetch(self.repo, self.files), self.files)
        except Exception as error:  # the hub's client raises its HTTP library's errors as well
            return _cached_instead(self.repo, self.older, error)


def _model_path(folder: Path, weights: list[str]) -> Path:
    return folder if weights[0].endswith(".safetensors") else folder / weights[0]


def _fetch(repo: str, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repo, allow_patterns=[glob.escape(file) for file in files]))


def _cached_instead(repo: str, cached: Path | None, error: Exception) -> Path:
    if cached is None:
        raise not_given(repo, error) from None
    log.warning("the hub did not answer; using the cached copy of %s", repo)
    return cached


def _ask_promptly(repo: str) -> "ModelInfo":
    from huggingface_hub import model_info

    # On a thread, because looking a host's name up has no time limit.
    asking = ThreadPoolExecutor(1)
    answer = asking.submit(model_info, repo, timeout=HUB_WAIT_S)
    asking.shutdown(wait=False)
    return answer.result(HUB_WAIT_S)


def _whole_model(repo: str, folder: Path, held: list[str], quant: str | None) -> Path | None:
    """A download that was cut short leaves only some of a model's files in the cache."""
    weights = choose_weights(repo, held, quant)
    if (path := _model_path(folder, weights)) == folder:
        weights = shards_of(folder, held)
        if not {*weights} <= {*held} or not {*TOKENIZER_FILES} & {*held}:
            return None
    parts = [found for file in weights if (found := re.search(r"-\d+-of-(\d+)\.\w+$", file))]
    return path if all(int(part[1]) <= len(parts) for part in parts) else None


def _from_cache(repo: str, quant: str | None) -> Path | None:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        revisions = [r for c in scan_cache_dir().repos if c.repo_id == repo for r in c.revisions]
    except (CacheNotFound, ValueError):
        return None
    for revision in sorted(revisions, key=lambda revision: -revision.last_modified):
        folder = revision.snapshot_path
        held = [str(file.file_path.relative_to(folder)) for file in revision.files]
        with contextlib.suppress(SetupError):
            if path := _whole_model(repo, folder, held, quant):
                return path
    return None


def _from_hub(repo: str, quant: str | None, cached: Path | None) -> Path | Download:
    from huggingface_hub import model_info, try_to_load_from_cache

    info = _ask_promptly(repo) if cached else model_info(repo, timeout=TIMEOUT_S)
    files = [file.rfilename for file in info.siblings or []]
    weights, texts, folder = choose_weights(repo, files, quant), [], Path(repo)
    if weights[0].endswith(".safetensors"):
        tokenizers = [name for name in TOKENIZER_FILES if name in files]
        texts = [*sorted(_SETTINGS_FILES.intersection(files)), *tokenizers[:1]]
        folder = _fetch(repo, texts)
        check_config(repo, read_config(folder))
        weights = shards_of(folder, files)
    held = [try_to_load_from_cache(repo, name, revision=info.sha) for name in weights]
    if all(isinstance(path, str) for path in held):
        return folder if texts else Path(str(held[0]))
    with ThreadPoolExecutor(PARALLEL_HEADERS) as pool:
        opened = pool.map(lambda name: HubFile(folder / name, repo, info.sha, name), weights)
        remote: dict[Path, WeightsFile] = {file.path: file for file in opened}
    return Download(repo, _model_path(folder, weights), remote, [*weights, *texts], cached)


def find_on_hub(repo: str, quant: str | None) -> Path | Download:
    """A folder or a GGUF file in the cache, or what must be downloaded to have it."""
    import huggingface_hub

    huggingface_hub.logging.disable_propagation()  # it prints its own lines; ours would repeat them
    cached = _from_cache(repo, quant)
    try:
        return _from_hub(repo, quant, cached)
    except SetupError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        return _cached_instead(repo, cached, error)

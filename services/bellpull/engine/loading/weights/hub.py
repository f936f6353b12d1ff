"""Finds a model on the Hugging Face hub or in its cache, and downloads the weights last of all.

The hub's client is imported late, because a local model should not wait for it.
"""

import contextlib
import glob
import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from bellpull.engine.loading.weights.checkpoint import WeightsFile
from bellpull.engine.loading.weights.choice import (
    choose_mmproj,
    choose_weights,
    gguf_models,
    model_name,
    safetensors_weights,
)
from bellpull.engine.loading.weights.folder import INDEX, TOKENIZER_FILES, read_config, shards_of
from bellpull.engine.loading.weights.hub_file import TIMEOUT_S, HubFile, not_given
from bellpull.engine.loading.weights.pooling import POOLING_FILES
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


class OnHub(NamedTuple):
    """Each is in the cache, or must be downloaded."""

    model: Path | Download
    mmproj: Path | Download | None = None


def _model_path(folder: Path, weights: list[str]) -> Path:
    return folder if weights[0].endswith(".safetensors") else folder / weights[0]


def _fetch(repo: str, files: list[str], into: Path | None = None) -> Path:
    """Each file of weights has a bar of progress. A snapshot's own bars garble the next line."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    for file in files:
        if file.lower().endswith((".safetensors", ".gguf")):
            hf_hub_download(repo, file, local_dir=into)
    patterns = [glob.escape(file) for file in files]
    with disable_progress_bars():
        return Path(snapshot_download(repo, allow_patterns=patterns, local_dir=into))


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


def _cached_revisions() -> Iterator[tuple[str, Path, list[str]]]:
    """Each with its repository and its files. A repository's newest comes first."""
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        repos = [repo for repo in scan_cache_dir().repos if repo.repo_type == "model"]
    except (CacheNotFound, ValueError):
        return
    for repo in sorted(repos, key=lambda repo: repo.repo_id):
        for revision in sorted(repo.revisions, key=lambda revision: -revision.last_modified):
            folder = revision.snapshot_path
            yield (
                repo.repo_id,
                folder,
                [str(f.file_path.relative_to(folder)) for f in revision.files],
            )


def _from_cache(repo: str, quant: str | None) -> tuple[Path | None, Path | None]:
    """The model, and its mmproj file."""
    for cached, folder, held in _cached_revisions():
        with contextlib.suppress(SetupError):
            if cached == repo and (path := _whole_model(repo, folder, held, quant)):
                mmproj = path != folder and choose_mmproj(held, str(path.relative_to(folder)))
                return path, folder / mmproj if mmproj else None
    return None, None


def cached_models() -> Iterator[tuple[str, Path]]:
    """The folders and GGUF files in the cache, each with its repository. Some may not be whole."""
    seen: set[tuple[str, str]] = set()
    for repo, folder, held in _cached_revisions():
        firsts = {model_name(file): file for file in reversed(gguf_models(held))}
        for name, file in sorted(
            (firsts | ({"": ""} if safetensors_weights(held) else {})).items()
        ):
            if (repo, name) not in seen:
                seen.add((repo, name))
                yield repo, folder / file


def _files_of(info: "ModelInfo") -> list[str]:
    return [file.rfilename for file in info.siblings or []]


def _needed(repo: str, quant: str | None, info: "ModelInfo") -> tuple[Path, list[str], list[str]]:
    """The weights and the other files. Those are downloaded here, into the folder."""
    files = _files_of(info)
    weights = choose_weights(repo, files, quant)
    if not weights[0].endswith(".safetensors"):
        return Path(repo), weights, []
    tokenizers = [name for name in TOKENIZER_FILES if name in files]
    settings = (f for f in files if f in _SETTINGS_FILES or POOLING_FILES.fullmatch(f))
    folder = _fetch(repo, texts := [*sorted(settings), *tokenizers[:1]])
    check_config(repo, read_config(folder))
    return folder, shards_of(folder, files), texts


def download_into(models: Path, repo: str, quant: str | None, with_mmproj: bool) -> Path:
    """Into OWNER/REPOSITORY under a folder of models. It fetches only what is missing."""
    from huggingface_hub import model_info

    try:
        _, weights, texts = _needed(repo, quant, info := model_info(repo, timeout=TIMEOUT_S))
        if with_mmproj and not texts and (mmproj := choose_mmproj(_files_of(info), weights[0])):
            weights = [*weights, mmproj]
        # A server that watches the folder takes this file as the sign of a model.
        last = "config.json" if texts else weights[0]
        for files in ([file for file in (*weights, *texts) if file != last], [last]):
            if files:
                _fetch(repo, files, models / repo)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        if isinstance(error, OSError) and error.errno:
            raise SetupError(f"cannot write to --models-dir: {error}") from None
        raise not_given(repo, error) from None
    return _model_path(models / repo, weights)


def _held_or_wanted(
    repo: str, info: "ModelInfo", needed: tuple[Path, list[str], list[str]], cached: Path | None
) -> Path | Download:
    from huggingface_hub import try_to_load_from_cache

    folder, weights, texts = needed
    revision = folder.name if texts else info.sha  # the weights must lie beside the other files
    held = [try_to_load_from_cache(repo, name, revision=revision) for name in weights]
    if all(isinstance(path, str) for path in held):
        return folder if texts else Path(str(held[0]))
    with ThreadPoolExecutor(PARALLEL_HEADERS) as pool:
        opened = pool.map(lambda name: HubFile(folder / name, repo, info.sha, name), weights)
        remote: dict[Path, WeightsFile] = {file.path: file for file in opened}
    return Download(repo, _model_path(folder, weights), remote, [*weights, *texts], cached)


def find_on_hub(repo: str, quant: str | None, with_mmproj: bool = False) -> OnHub:
    import huggingface_hub

    huggingface_hub.logging.disable_propagation()  # it prints its own lines; ours would repeat them
    cached, cached_mmproj = _from_cache(repo, quant)
    try:
        info = (
            _ask_promptly(repo) if cached else huggingface_hub.model_info(repo, timeout=TIMEOUT_S)
        )
        needed = folder, weights, texts = _needed(repo, quant, info)
        model = _held_or_wanted(repo, info, needed, cached)
        if with_mmproj and not texts and (name := choose_mmproj(_files_of(info), weights[0])):
            return OnHub(model, _held_or_wanted(repo, info, (folder, [name], []), cached_mmproj))
        return OnHub(model)
    except SetupError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        return OnHub(_cached_instead(repo, cached, error), cached_mmproj if with_mmproj else None)

"""Turns what was given as -m into files on this machine."""

import contextlib
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from bellpull.engine.loading.weights.gguf import SPLIT_NAME
from bellpull.errors import SetupError

LOAD_TIME_TYPES = ("q8_0", "q4_0")
PREFERRED_TYPES = ("Q4_K_M", "Q8_0")
HUB_WAIT_S = 2.0  # for the hub's answer, before a cached model is used without it
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w-]+))?", re.ASCII)
_TEXT_FILES = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "model.safetensors.index.json",
}

log = logging.getLogger(__name__)


class Located(NamedTuple):
    path: Path  # a GGUF file, or a folder of safetensors
    name: str
    quantize: str | None = None


def _stem(file: str) -> str:
    name = Path(file).name
    return match[1] if (match := SPLIT_NAME.fullmatch(name)) else name.removesuffix(".gguf")


def _ggufs(files: list[str]) -> list[str]:
    return sorted(f for f in files if f.lower().endswith(".gguf") and "mmproj" not in f.lower())


def _one_copy(files: list[str]) -> list[str]:
    """A repository may have the same model whole and split, or in several folders."""
    whole = [file for file in files if not SPLIT_NAME.fullmatch(file)]
    if whole:
        return [min(whole, key=len)]
    copies = [re.sub(r"-\d{5}-of-", "-of-", file) for file in files]
    return [file for file, copy in zip(files, copies, strict=True) if copy == copies[0]]


def choose_files(repo: str, files: list[str], quant: str | None) -> list[str]:
    """The files of a hub repository that make up the wanted model, the one to open first."""
    weights = [file for file in files if re.fullmatch(r"model[\w.-]*\.safetensors", file)]
    folder = [*weights, *sorted(_TEXT_FILES.intersection(files))]
    if weights and quant is None:
        return folder
    ggufs = _ggufs(files)
    for wanted in [quant] if quant else PREFERRED_TYPES:
        ending = re.compile(rf"(^|[-._]){re.escape(wanted)}$", re.IGNORECASE)
        if stems := [_stem(file) for file in ggufs if ending.search(_stem(file))]:
            return _one_copy([file for file in ggufs if _stem(file) == min(stems, key=len)])
    if weights and quant and quant.lower() in LOAD_TIME_TYPES:
        return folder
    stems = sorted({_stem(file) for file in ggufs})
    if quant is None and len(stems) == 1:
        return _one_copy(ggufs)
    if stems:
        raise SetupError(
            f"{repo} has {', '.join(stems)}; choose one by its ending, as {repo}:QUANT"
        )
    if weights:
        raise SetupError(f"{repo} has no GGUF file; use {repo}:Q8_0 or {repo}:Q4_0 to quantise it")
    raise SetupError(f"{repo} has neither safetensors nor GGUF weights; choose another model")


def _download(repo: str, quant: str | None) -> Path:
    # Imported late: a local model should not wait for it.
    import huggingface_hub as hub

    hub.logging.disable_propagation()  # it prints its own lines, and ours would repeat them
    cached = _from_cache(repo, quant)
    try:
        if cached:
            _ask_once(repo)
        files = choose_files(repo, hub.list_repo_files(repo), quant)
        log.info("fetching %s", repo)
        return Path(hub.snapshot_download(repo, allow_patterns=files)) / files[0]
    except SetupError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        if cached:
            log.warning("the hub did not answer; using the cached copy of %s", repo)
            return cached
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"{repo} is not a file or folder here, and the Hugging Face hub did not give it "
            f"({cause}); check the name and the network, and set HF_TOKEN for a gated model"
        ) from None


def _ask_once(repo: str) -> None:
    """Raises unless the hub answers promptly. Its client's other calls retry for half a minute."""
    from huggingface_hub import model_info

    # On a thread, because looking a host's name up has no time limit.
    asking = ThreadPoolExecutor(1)
    answer = asking.submit(model_info, repo, timeout=HUB_WAIT_S)
    asking.shutdown(wait=False)
    answer.result(HUB_WAIT_S)


def _is_whole(files: list[str]) -> bool:
    """A download that was cut short leaves some of a model's files in the cache."""
    parts = [found for file in files if (found := re.search(r"-\d+-of-(\d+)\.\w+$", file))]
    if any(int(part[1]) != len(parts) for part in parts):
        return False
    return files[0].endswith(".gguf") or {"config.json", "tokenizer.json"} <= set(files)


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
            if _is_whole(files := choose_files(repo, held, quant)):
                return folder / files[0]
    return None


def _local(path: Path) -> Located:
    if path.suffix == ".safetensors" or path.name == "config.json":
        path = path.parent
    if path.is_file():
        return Located(path, _stem(path.name))
    ggufs = _ggufs([file.name for file in path.iterdir()])
    if not ggufs or any(path.glob("*.safetensors")):
        return Located(path, path.resolve().name)
    if len({_stem(file) for file in ggufs}) > 1:
        raise SetupError(f"{path} has several models ({', '.join(ggufs)}); give -m one of them")
    return _local(path / ggufs[0])


def locate(model: str) -> Located:
    model = model.strip()
    if not model:
        raise SetupError("-m is empty; it takes a hub id, a folder or a GGUF file")
    if (path := Path(model).expanduser()).exists():
        return _local(path)
    match = _HUB_ID.fullmatch(re.sub(r"^(https://)?(huggingface|hf)\.co/", "", model).rstrip("/"))
    if match is None or model.endswith((".gguf", ".safetensors")):
        raise SetupError(
            f"{model} does not exist; -m takes a GGUF file, a folder, or a hub id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    repo, quant = match[1], match[2]
    file = _download(repo, quant)
    if file.suffix == ".safetensors":
        return Located(file.parent, repo, quant and quant.lower())
    return Located(file, repo)

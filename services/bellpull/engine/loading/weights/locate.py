"""Turns what was given as -m into a model's files."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from bellpull.engine.loading.weights.choice import (
    choose_mmproj,
    gguf_models,
    model_name,
    one_copy,
    safetensors_weights,
)
from bellpull.engine.loading.weights.hub import Download, find_on_hub
from bellpull.errors import SetupError

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w-]+))?", re.ASCII)


class Located(NamedTuple):
    path: Path  # a GGUF file, or a folder of safetensors
    name: str
    quantize: str | None = None


class Found(NamedTuple):
    """A model whose headers can be read, though its weights may still be on the hub."""

    located: Located
    download: Download | None = None
    mmproj: Path | Download | None = None  # that came with a GGUF file

    @property
    def is_on_hub(self) -> bool:
        return self.download is not None or isinstance(self.mmproj, Download)

    def with_weights(self) -> "Found":
        located = self.located._replace(path=self.download.run()) if self.download else self.located
        mmproj = self.mmproj.run() if isinstance(self.mmproj, Download) else self.mmproj
        return Found(located, None, mmproj)


def _in_folder(folder: Path) -> Located:
    files = [file.name for file in folder.iterdir()]
    has_config = "config.json" in files
    # A clone of a repository has its split models in sub-folders.
    ggufs = gguf_models(files) or gguf_models(
        str(file.relative_to(folder)) for file in folder.glob("*/*")
    )
    if not ggufs or (has_config and safetensors_weights(files)):
        return Located(folder, folder.resolve().name)
    if len(set(map(model_name, ggufs))) > 1:
        raise SetupError(f"{folder} has several models ({', '.join(ggufs)}); give -m one of them")
    return _local(folder / one_copy(ggufs)[0])


def _local(path: Path) -> Located:
    if path.suffix == ".safetensors" or path.name == "config.json":
        path = path.parent
    return _in_folder(path) if path.is_dir() else Located(path, model_name(path.name))


def hub_id(model: str) -> tuple[str, str | None]:
    """The repository, and the type after its colon."""
    if not (model := model.strip()):
        raise SetupError("-m is empty; it takes a hub id, a folder or a GGUF file")
    match = _HUB_ID.fullmatch(re.sub(r"^(https://)?(huggingface|hf)\.co/", "", model).rstrip("/"))
    if match is None or model.endswith((".gguf", ".safetensors")):
        raise SetupError(
            f"{model} does not exist; -m takes a GGUF file, a folder, or a hub id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct"
        )
    return match[1], match[2]


def on_this_machine(model: str) -> Located | None:
    path = Path(model.strip()).expanduser()
    return _local(path) if model.strip() and path.exists() else None


def name_of(model: str) -> str:
    """The name under which it would be served. It does not ask the hub."""
    return located.name if (located := on_this_machine(model)) else hub_id(model)[0]


def _mmproj_beside(model: Path) -> Path | None:
    with contextlib.suppress(OSError):  # a folder may let its files be read, but not listed
        files = [file.name for file in model.parent.iterdir()]
        if model.is_file() and (name := choose_mmproj(files, model.name)):
            return model.with_name(name)
    return None


def find(model: str, with_mmproj: bool = False) -> Found:
    """Downloads no weights."""
    if located := on_this_machine(model):
        return Found(located, None, _mmproj_beside(located.path) if with_mmproj else None)
    repo, quant = hub_id(model)
    answer, mmproj = find_on_hub(repo, quant, with_mmproj)
    path, download = (answer.path, answer) if isinstance(answer, Download) else (answer, None)
    located = Located(path, repo, quant.lower() if quant and path.is_dir() else None)
    return Found(located, download, mmproj)


def locate(model: str, with_mmproj: bool = False) -> Located:
    """Downloads what is missing, without asking whether the model can be served."""
    return find(model, with_mmproj).with_weights().located

"""Which of the files in a repository or a folder are the model. It goes by their names alone."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from bellpull.errors import SetupError

LOAD_TIME_TYPES = ("q8_0", "q4_0")
PREFERRED_TYPES = ("Q4_K_M", "Q8_0")
MMPROJ_TYPES = ("F16", "BF16", "Q8_0", "F32")  # the first that there is is taken
SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)

# macOS leaves ._NAME and __MACOSX. Git and the hub's client keep their own in hidden folders.
_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX/)")
# What browsers, Windows and macOS call a second copy.
_COPY = re.compile(r"( ?\(\d+\)| - Copy( \(\d+\))?| copy( \d+)?)(?=\.\w+$)")
_UNFINISHED = (".crdownload", ".part", ".partial", ".download", ".aria2", ".incomplete")
_DRAFT = "(mtp|eagle3|dflash|dspark)"
_QUANTISED = re.compile(r"(^|[-._/])([it]?q\d|(mx|nv)fp4)", re.IGNORECASE)


def _without_litter(files: Iterable[str]) -> list[str]:
    seen = {file for file in files if not _HIDDEN.search(file)}
    return sorted(f for f in seen if not _COPY.search(f) or _COPY.sub("", f) not in seen)


def _whole_name(file: str) -> str:
    """Without the suffix and the number of a part, so that a model's parts all have one name."""
    split = SPLIT_NAME.fullmatch(file)
    return split[1] if split else re.sub(r"(?i)\.gguf$", "", file)


def model_name(file: str) -> str:
    return _whole_name(PurePath(file).name)


def _is_companion(file: str) -> bool:
    """An image encoder, a draft head, or the importance matrix that guided the quantisation."""
    name = PurePath(file).name.lower()
    if "mmproj" in file.lower() or re.match(rf"{_DRAFT}[-._]|imatrix", name):
        return True
    return "imatrix" in name and not _QUANTISED.search(file)  # NAME-IQ3_M-imatrix is a model


def gguf_models(files: Iterable[str]) -> list[str]:
    ggufs = [file for file in _without_litter(files) if file.lower().endswith(".gguf")]
    models = [file for file in ggufs if not _is_companion(file)]
    # NAME-MTP-Q8_0 is a draft head beside NAME-Q8_0, but by itself a model that includes one.
    plain = [file for file in models if not re.search(rf"(?i)(^|[-._/]){_DRAFT}[-._/]", file)]
    return plain or models


def _without_type(file: str) -> str:
    """What is left of a name without the words that differ between a model's files."""
    name = re.sub(r"(?i)mmproj|\bmodel\b", "", model_name(file))
    name = re.split(r"(?i)(?:^|[-._])(?:ud-|i1-)?(?:[it]?q\d|(?:mx|nv)fp4|b?fp?(?:16|32))", name)[0]
    return name.strip("-._").lower()


def choose_mmproj(files: Iterable[str], model: str) -> str | None:
    """The image encoder that goes with a GGUF file, if the names leave no doubt."""
    files, own = _without_litter(files), _without_type(model)
    found = [file for file in files if "mmproj" in file.lower() and file.lower().endswith(".gguf")]
    named = [file for file in found if own and _without_type(file) == own]
    if not named and any(_without_type(other) != own for other in gguf_models(files)):
        return None
    found = named or found
    found = [f for f in found if PurePath(f).parent == PurePath(model).parent] or found
    preferred = (file for kind in MMPROJ_TYPES for file in _of_type(found, kind))
    return next(preferred, found[0] if found else None)


def one_copy(files: list[str]) -> list[str]:
    """A repository may have the same model whole and split, or in several folders."""
    whole = [file for file in files if not SPLIT_NAME.fullmatch(file)]
    if whole:
        return [min(whole, key=len)]
    copies = [re.sub(r"(?i)-\d{5}-of-", "-of-", file) for file in files]
    return [file for file, copy in zip(files, copies, strict=True) if copy == copies[0]]


def _of_type(ggufs: list[str], quant: str) -> list[str]:
    """The type is best the end of a name, else any word of it, else the name of its folder."""
    word = rf"(?i)(^|[-._/]){re.escape(quant)}"
    for pattern in (rf"{word}$", rf"{word}[-.][^/]*$", rf"{word}/"):
        if found := [file for file in ggufs if re.search(pattern, _whole_name(file))]:
            shortest = min(map(model_name, found), key=len)
            return one_copy([file for file in found if model_name(file) == shortest])
    return []


def safetensors_weights(files: Iterable[str]) -> list[str]:
    """The model's own, among a folder's files. An index may name others."""
    # Sub-folders such as original/ hold the same weights for other programs. So does Mistral's
    # consolidated.safetensors, under other names.
    found = [
        file
        for file in _without_litter(files)
        if re.fullmatch(r"(?!consolidated|adapter_model)[^/]*\.safetensors", file)
    ]
    if "model.safetensors" in found:
        return ["model.safetensors"]
    return [file for file in found if re.search(r"-\d+-of-\d+\.safetensors$", file)] or found


def no_weights(where: object, files: list[str]) -> SetupError:
    """For a repository or a folder that has no model in a format that is read."""
    if unfinished := [file for file in files if file.endswith(_UNFINISHED)]:
        return SetupError(f"{where} has {unfinished[0]}, a download that has not ended; finish it")
    if "adapter_config.json" in files:
        return SetupError(f"{where} is a LoRA adapter; give it to --lora, and its model to -m")
    if any(re.fullmatch(r"consolidated.*\.safetensors", file) for file in files):
        return SetupError(
            f"{where} has its weights only in Mistral's own format (consolidated.safetensors), "
            "which is not read; use the model in transformers' format, or as GGUF"
        )
    if ggufs := [file for file in _without_litter(files) if file.lower().endswith(".gguf")]:
        return SetupError(
            f"{where} has only files that go with a model, such as {ggufs[0]}; give -m the model"
        )
    return SetupError(
        f"{where} has neither safetensors nor GGUF weights; others, such as PyTorch's .bin files "
        "and ONNX, are not read"
    )


def choose_weights(repo: str, files: list[str], quant: str | None) -> list[str]:
    """The weights of the wanted model in a hub repository, the file to open first."""
    weights = safetensors_weights(files) if "config.json" in files else []
    ggufs = gguf_models(files)
    # A repository of GGUF files may keep config.json, and some stray safetensors file.
    if weights and quant is None and (weights[0].startswith("model") or not ggufs):
        return weights
    for wanted in [quant] if quant else PREFERRED_TYPES:
        if found := _of_type(ggufs, wanted):
            return found
    if weights and quant and quant.lower() in LOAD_TIME_TYPES:
        return weights
    names = sorted(set(map(model_name, ggufs)))
    if quant is None and len(names) == 1:
        return one_copy(ggufs)
    if names:
        raise SetupError(f"{repo} has {', '.join(names)}; choose one by its type, as {repo}:QUANT")
    if weights:
        raise SetupError(f"{repo} has no GGUF file; use {repo}:Q8_0 or {repo}:Q4_0 to quantise it")
    if safetensors_weights(files):
        raise SetupError(f"{repo} has no config.json; choose a model in transformers' format")
    raise no_weights(repo, files)

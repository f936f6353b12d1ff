"""The sampling settings that come with a model, under the names that requests use."""

import logging
from collections.abc import Mapping
from typing import Any

_SAME = ("top_k", "top_p", "min_p")
_IN_FOLDER = {
    **{name: name for name in (*_SAME, "temperature", "typical_p")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repetition_penalty": "repeat_penalty",
}
_GGUF_PREFIX = "general.sampling."
_IN_GGUF = {
    **{name: name for name in (*_SAME, "xtc_probability", "xtc_threshold")},
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    "sequence": "samplers",
}

log = logging.getLogger(__name__)


def _renamed(given: Mapping[str, Any], names: dict[str, str]) -> dict[str, float | str]:
    # GGUF has 32-bit floats, in which 0.7 is 0.699999988.
    return {
        names[name]: float(f"{value:.7g}") if isinstance(value, float) else value
        for name, value in given.items()
        if name in names and type(value) in (int, float, str)
    }


def folder_sampling(generation_config: Mapping[str, Any]) -> dict[str, float | str]:
    found = _renamed(generation_config, _IN_FOLDER)
    if generation_config.get("do_sample") is False:
        found["temperature"] = 0.0
    if found.get("repeat_penalty", 1) != 1:
        found["repeat_last_n"] = -1  # transformers looks back over the whole text
    return found


def gguf_sampling(metadata: Mapping[str, Any]) -> dict[str, float | str]:
    if metadata.get(f"{_GGUF_PREFIX}mirostat"):
        log.warning("the model asks for Mirostat, which is not supported; its other settings apply")
    return _renamed(metadata, {_GGUF_PREFIX + key: name for key, name in _IN_GGUF.items()})

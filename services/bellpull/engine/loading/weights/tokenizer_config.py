"""A folder's chat templates and named tokens, from the files in which transformers seeks them."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bellpull.engine.loading.weights.text_files import read_json, read_text
from bellpull.errors import SetupError

TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


class TokenizerConfig(NamedTuple):
    templates: dict[str, str]  # by name, such as default or tool_use
    special_tokens: dict[str, str]  # by a template's name for them, such as pad_token


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def _listed_templates(path: Path, config: dict[str, Any]) -> dict[str, str]:
    try:
        found = msgspec.convert(config.get("chat_template"), str | list[_NamedTemplate] | None)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path} has an unusable chat_template: {error}; mend it") from None
    if isinstance(found, str):
        return {"default": found}
    return {entry.name: entry.template for entry in found or []}


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """A template's own file comes first, then the processor's file, then the tokenizer's."""
    paths = {name: folder / file for name, file in TEMPLATE_FILES.items()}
    separate = {name: read_text(path) for name, path in paths.items() if path.exists()}
    if "default" in separate:
        return separate
    processor = folder / "chat_template.json"
    listed = _listed_templates(processor, read_json(processor, dict[str, Any], optional=True))
    return (listed or _listed_templates(folder / "tokenizer_config.json", config)) | separate


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    given = {name: token for name, token in config.items() if name.endswith("_token")}
    for group in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(group), dict):  # a list of tokens gives them no names
            given |= config[group]
    texts = {n: t.get("content") if isinstance(t, dict) else t for n, t in given.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    config = read_json(folder / "tokenizer_config.json", dict[str, Any], optional=True)
    tokens = _named_tokens(config)
    if "added_tokens_decoder" not in config:  # transformers reads the older file only then
        older = read_json(folder / "special_tokens_map.json", dict[str, Any], optional=True)
        tokens |= _named_tokens(older)
    return TokenizerConfig(_templates(folder, config), tokens)

"""`--config FILE`: a TOML file with a key for each flag. Flags and variables win over it."""

import difflib
import json
import tomllib
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup, TyperOption

from bellpull.errors import SetupError
from bellpull.files import read_text

VERSION = 1
# These take a hub id too, so they are paths only if there is such a file.
MODEL_FLAGS = ("model", "model-draft")
FILE_FLAGS = (
    *("api-key-file", "chat-template-file", "health-file", "cache-dir"),
    *("nats-login", "nats-ca", "nats-cert", "nats-key"),
)


def _options_by_key(context: typer.Context) -> dict[str, TyperOption]:
    """The options of `serve`, which has them all: one file may be given to every service."""
    root = context.find_root().command
    assert isinstance(root, TyperGroup)
    return {
        name.removeprefix("--"): option
        for option in root.commands["serve"].params
        for name in option.opts
        if isinstance(option, TyperOption) and name.startswith("--") and name != "--config"
    }


def _unknown(key: str, value: Any, known: list[str]) -> str:
    if isinstance(value, dict):
        return f"[{key}] is no table of this file; put its keys at the top, above any [default]"
    close = difflib.get_close_matches(key, known, 1)
    advice = f"did you mean {close[0]!r}?" if close else "`bellpull serve --help` lists them."
    return f"{key!r} is no flag; {advice} A request's field goes under [default]"


def _as_typed(key: str, value: Any, option: TyperOption, folder: Path) -> str | list[str]:
    """The value as it would stand on the command line, so that one parser checks both."""
    if key == "default" and isinstance(value, dict):
        return [f"{field}={json.dumps(given, default=str)}" for field, given in value.items()]
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise typer.BadParameter("it takes a value, not a table or a list of lists")
    if not option.is_flag and any(isinstance(item, bool) for item in items):
        raise typer.BadParameter("it takes a value, not true or false")
    words = [str(item) for item in items]
    if option.multiple:
        return words or [""]  # so that `api-key = []` is refused like an empty --api-key
    text = ",".join(words)
    if text and (key in FILE_FLAGS or (key in MODEL_FLAGS and (folder / text).exists())):
        return str(folder / Path(text).expanduser())
    return text


def _settings(context: typer.Context, table: dict[str, Any], folder: Path) -> dict[str, Any]:
    if (version := str(table.pop("version", VERSION))) != str(VERSION):
        raise SetupError(
            f"it has version {version}, and this Bellpull reads version {VERSION}; "
            "upgrade Bellpull, or correct the number"
        )
    options, settings = _options_by_key(context), dict[str, Any]()
    for written, value in table.items():
        key = written.lower().replace("_", "-").lstrip("-")
        if (option := options.get(key)) is None:
            raise SetupError(_unknown(key, value, list(options)))
        if option.name in settings:
            raise SetupError(f"{written!r} sets {option.opts[0]} a second time; keep one")
        try:
            typed = _as_typed(key, value, option, folder)
            option.process_value(context, typed)
        except typer.BadParameter as error:
            raise SetupError(f"{written!r} is wrong: {error.message}") from None
        settings[str(option.name)] = typed
    return settings


def load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Runs before the other flags are read, and makes the file's values their defaults."""
    if path is None or context.resilient_parsing:
        return path
    text = read_text(path, "--config")
    try:
        context.default_map = _settings(context, tomllib.loads(text), path.expanduser().parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        example = 'model = "owner/repo"'
        raise SetupError(f"{path} is not TOML: {error}; write lines like {example}") from None
    except SetupError as error:
        raise SetupError(f"in {path}, {error}") from None
    return path


def after_config(context: typer.Context, pairs: list[str] | None) -> list[str]:
    """`--default` for one field must leave the file's other fields in force."""
    return [*(context.default_map or {}).get("default", []), *(pairs or [])]

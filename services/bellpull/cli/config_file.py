"""`--config FILE`: a TOML file with a key for each flag. Flags and variables win over it."""

import difflib
import json
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup, TyperOption

from bellpull.engine.loading.settings import EngineSettings
from bellpull.errors import SetupError
from bellpull.files import read_text

VERSION = 1
# These take a hub id too, so they are paths only if there is such a file.
MODEL_FLAGS = ("model", "model-draft")
FILE_FLAGS = (
    *("api-key-file", "chat-template-file", "health-file", "cache-dir", "lora", "models-dir"),
    *("mmproj", "nats-login", "nats-ca", "nats-cert", "nats-key"),
)
TABLES = "models"
ON_DEMAND = "on-demand"
# What a model's own table may set, beside ON_DEMAND. Its name is its alias.
MODEL_OPTIONS = {each.name for each in fields(EngineSettings)} - {"alias"}
MODEL_OPTIONS |= {"models", "default", "chat_template_file"}

ModelTables = dict[str, dict[str, Any]]  # by a model's name, and then by its flags' fields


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
        advice = f"put its keys at the top, or for one model's write [models.{key}]"
        return f"[{key}] is no table of this file; {advice}"
    close = difflib.get_close_matches(key, known, 1)
    advice = f"did you mean {close[0]!r}?" if close else "`bellpull serve --help` lists them."
    return f"{key!r} is no flag; {advice} A request's field goes under [default]"


def _as_typed(key: str, value: Any, option: TyperOption, folder: Path) -> str | list[str]:
    """The value as it would stand on the command line, so that one parser checks both."""
    if key == "default" and isinstance(value, dict):
        return [f"{field}={json.dumps(given, default=str)}" for field, given in value.items()]
    items = value if isinstance(value, list) else [value]
    if key == "model" and any(isinstance(item, dict) for item in items):
        raise typer.BadParameter("a model's table is written [models.NAME]")
    if any(isinstance(item, dict | list) for item in items):
        raise typer.BadParameter("it takes a value, not a table or a list of lists")
    if not option.is_flag and any(isinstance(item, bool) for item in items):
        raise typer.BadParameter("it takes a value, not true or false")
    words = [str(item) for item in items]
    if not option.multiple:
        return _from_folder(key, ",".join(words), folder)
    if not words and key in (*MODEL_FLAGS, *FILE_FLAGS):
        return []
    # `api-key = []` is refused like an empty --api-key.
    return [_from_folder(key, word, folder) for word in words] or [""]


def _from_folder(key: str, text: str, folder: Path) -> str:
    if text and (key in FILE_FLAGS or (key in MODEL_FLAGS and (folder / text).exists())):
        return str(folder / Path(text).expanduser())
    return text


def _key(written: str) -> str:
    return written.lower().replace("_", "-").lstrip("-")


def _settings(
    context: typer.Context, table: dict[str, Any], folder: Path
) -> dict[str, tuple[Any, Any]]:
    """By each flag's field: the value as it would be typed, and as it is once it is parsed."""
    options, settings = _options_by_key(context), dict[str, tuple[Any, Any]]()
    for written, value in table.items():
        if (option := options.get(key := _key(written))) is None:
            raise SetupError(_unknown(key, value, list(options)))
        if option.name in settings:
            raise SetupError(f"{written!r} sets {option.opts[0]} a second time; keep one")
        try:
            typed = _as_typed(key, value, option, folder)
            settings[str(option.name)] = (typed, option.process_value(context, typed))
        except typer.BadParameter as error:
            raise SetupError(f"{written!r} is wrong: {error.message}") from None
    return settings


def _model_table(context: typer.Context, table: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise SetupError("it is no table; write [models.NAME], and that model's keys below it")
    on_demand = [table.pop(key) for key in list(table) if _key(key) == ON_DEMAND]
    if not all(isinstance(value, bool) for value in on_demand):
        raise SetupError(f"{ON_DEMAND!r} takes true or false")
    settings = {name: value for name, (_, value) in _settings(context, table, folder).items()}
    if shared := min(settings.keys() - MODEL_OPTIONS, default=None):
        advice = "the table's name is the model's" if shared == "alias" else "put it at the top"
        raise SetupError(f"{shared.replace('_', '-')!r} cannot be set for one model; {advice}")
    if len(models := settings.pop("models", ())) > 1:
        raise SetupError("'model' lists several; give each a table of its own")
    return settings | dict(zip(["model"], models, strict=False)) | {ON_DEMAND: any(on_demand)}


def _read(context: typer.Context, table: dict[str, Any], folder: Path) -> None:
    if (version := str(table.pop("version", VERSION))) != str(VERSION):
        raise SetupError(
            f"it has version {version}, and this Bellpull reads version {VERSION}; "
            "upgrade Bellpull, or correct the number"
        )
    if not isinstance(tables := table.pop(TABLES, {}), dict):
        raise SetupError('list models as model = ["A", "B"], or give each a table, [models.NAME]')
    for name, own in tables.items():
        try:
            context.meta.setdefault(TABLES, {})[name] = _model_table(context, own, folder)
        except SetupError as error:
            raise SetupError(f"under [models.{json.dumps(name)}], {error}") from None
    context.default_map = {n: typed for n, (typed, _) in _settings(context, table, folder).items()}
    if len(models := context.default_map.get("models", ())) == 1:
        context.default_map["model"] = models[0]  # for the commands that take only one


def load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Runs before the other flags are read, and makes the file's values their defaults."""
    if path is None or context.resilient_parsing:
        return path
    text = read_text(path, "--config")
    try:
        _read(context, tomllib.loads(text), path.expanduser().parent)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        example = 'model = "owner/repo"'
        raise SetupError(f"{path} is not TOML: {error}; write lines like {example}") from None
    except SetupError as error:
        raise SetupError(f"in {path}, {error}") from None
    return path


def after_config(context: typer.Context, pairs: list[str] | None) -> list[str]:
    """`--default` for one field must leave the file's other fields in force."""
    return [*(context.default_map or {}).get("default", []), *(pairs or [])]

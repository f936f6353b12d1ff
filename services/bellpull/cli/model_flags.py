"""From an engine's flags and --config's tables to each model's own settings."""

from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from bellpull.cli.config_file import ON_DEMAND
from bellpull.cli.options import EngineFlags
from bellpull.engine.loading.devices import names_remote
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.locate import name_of
from bellpull.errors import SetupError

# At the top, these are for a single -m.
FOR_ONE_MODEL = ("alias", "lora", "mmproj", "pooling", "model_draft")
_SETTINGS = [each.name for each in fields(EngineSettings)]


class ChosenModel(NamedTuple):
    name: str
    settings: EngineSettings
    is_pinned: bool
    template_file: Path | None


def chosen(flags: EngineFlags, name: str, model: str, is_pinned: bool) -> ChosenModel:
    """A model's table wins over the flags, which are for all models."""
    table = flags.tables.get(name, {})
    values = {key: table.get(key, getattr(flags, key)) for key in _SETTINGS}
    if [model] != flags.models:
        values |= {key: table.get(key) for key in FOR_ONE_MODEL}
    settings = replace(EngineSettings(**values), model=model, alias=name)
    is_pinned = is_pinned and not table.get(ON_DEMAND)
    if names_remote(settings.device) and not is_pinned:
        raise SetupError(
            f"{name!r} has a `remote` in --device, so it cannot load on demand; "
            "name it with -m, and set `device` in its own table of --config"
        )
    template = table.get("chat_template_file")
    return ChosenModel(name, settings, is_pinned, template and Path(template))


def _name(flags: EngineFlags, model: str) -> str:
    try:
        return flags.alias or name_of(model)
    except (SetupError, OSError):  # which its load will raise again, where gateways hear of it
        return Path(model).name


def named_models(flags: EngineFlags) -> list[ChosenModel]:
    """Those of -m and of the tables. --models-dir has more."""
    given = flags.models or []
    if len(given) != 1 and (key := next((k for k in FOR_ONE_MODEL if getattr(flags, k)), None)):
        raise SetupError(
            f"--{key.replace('_', '-')} is for one model, and -m names {len(given)}; "
            "set it in that model's own table of --config, [models.NAME]"
        )
    pairs = [(_name(flags, model), model) for model in given]
    pairs += [(name, table["model"]) for name, table in flags.tables.items() if "model" in table]
    names = [name for name, _ in pairs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SetupError(
            f"two models would be served as {twice!r}; give each a table in --config, "
            "[models.NAME], whose name it then has"
        )
    if not flags.models_dir and (stray := min(flags.tables.keys() - names, default=None)):
        raise SetupError(
            f"--config has a table for {stray!r}, which is not served; give it a `model`"
        )
    if not pairs and not flags.models_dir:
        raise SetupError("name a model with -m, or a folder of models with --models-dir")
    return [chosen(flags, name, model, is_pinned=True) for name, model in pairs]

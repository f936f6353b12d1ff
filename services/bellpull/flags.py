"""Declares a dataclass's field as a flag, so that one class is the flags and the settings."""

import re
from dataclasses import MISSING, field, fields
from typing import Any, TypeVar

REQUIRED: Any = MISSING  # in place of a default

T = TypeVar("T")


def flag(default: T, names: str, text: str, **more: Any) -> T:
    """The first of the names also gives the BELLPULL_* variable. `more` is for `typer.Option`."""
    return field(default=default, metadata={"names": names.split(), "help": text, **more})


def flag_of(settings: Any, name: str) -> Any:
    """The same flag as another class has."""
    (same,) = (each for each in fields(settings) if each.name == name)
    return field(default=same.default, metadata=same.metadata)


def is_quoted(value: str) -> bool:
    return re.fullmatch(r"""(?s)\s*(["']).*\1\s*""", value) is not None

"""Reads the small files of a model folder, with errors that name the file and the fix."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from bellpull.engine.loading.weights.checkpoint import explain_foreign_file
from bellpull.errors import SetupError

T = TypeVar("T")


def read_text(path: Path) -> str:
    if not path.is_file():
        raise SetupError(f"{path} is missing; download the whole model folder")
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise explain_foreign_file(path, data[:256], "text")
    # Editors on Windows save UTF-16, or put a byte order mark first.
    return data.decode(json.detect_encoding(data), errors="replace")


def _invalid(path: Path, error: Exception) -> SetupError:
    return SetupError(f"{path} is not valid: {error}; mend it or download it again")


def convert_json(path: Path, parsed: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(parsed, kind)
    except (RecursionError, msgspec.ValidationError) as error:
        raise _invalid(path, error) from None


def parse_json(path: Path, text: str, kind: type[T]) -> T:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip()[:1] in ("<", ""):
            raise explain_foreign_file(path, text[:256].encode(), "JSON") from None
        raise _invalid(path, error) from None
    return convert_json(path, parsed, kind)


def read_json(path: Path, kind: type[T], optional: bool = False) -> T:
    return parse_json(path, "{}" if optional and not path.exists() else read_text(path), kind)

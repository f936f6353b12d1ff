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


def parse_json(path: Path, text: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(json.loads(text), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        if text.lstrip()[:1] in ("<", ""):
            raise explain_foreign_file(path, text[:256].encode(), "JSON") from None
        raise SetupError(f"{path} is not valid: {error}; mend it or download it again") from None


def read_json(path: Path, kind: type[T], optional: bool = False) -> T:
    return parse_json(path, "{}" if optional and not path.exists() else read_text(path), kind)

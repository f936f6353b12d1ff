"""What a model's files hold, whatever their format."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bellpull.errors import SetupError


@dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    offset: int
    size: int  # in bytes
    type: str  # as GGUF and safetensors both spell it: F16, BF16, Q8_0...
    shape: tuple[int, ...]  # rows first

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def cut(self, rows: int) -> list["Tensor"]:
        """Into matrices of `rows` rows, for a tensor that stacks several."""
        count = self.elements // (rows * self.shape[-1])
        size, shape = self.size // count, (rows, self.shape[-1])
        return [
            replace(self, offset=self.offset + n * size, size=size, shape=shape)
            for n in range(count)
        ]

    def read(self, most: int | None = None) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size if most is None else min(most, self.size))

    def floats(self) -> NDArray[np.float32]:
        if self.type == "BF16":
            return (np.frombuffer(self.read(), "<u2").astype(np.uint32) << 16).view(np.float32)
        if self.type not in ("F32", "F16"):
            raise SetupError(f"{self.path}: {self.name!r} is {self.type}, but must hold floats")
        return np.frombuffer(self.read(), "<f4" if self.type == "F32" else "<f2").astype(np.float32)


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: str  # in the format of tokenizer.json
    chat_template: str | None
    bos_token: str
    eos_token: str
    eos_tokens: frozenset[int]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: Literal["gguf", "safetensors"]
    architecture: str
    config: dict[str, Any]  # config.json, or all of a GGUF file's metadata
    tensors: dict[str, Tensor]


def explain_foreign_file(path: Path, start: bytes, expected: str) -> SetupError:
    """For a file that does not begin as its format must."""
    text = start.lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return SetupError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html")):
        return SetupError(
            f"{path} is an HTML page; download the file itself, not the page about it"
        )
    if not start:
        return SetupError(f"{path} is empty; download it again")
    return SetupError(
        f"{path} is not a {expected} file; -m takes a GGUF file, a folder or a hub id"
    )


def cut_short(path: Path, needed: int) -> SetupError:
    return SetupError(
        f"{path} is cut short or corrupt: it has {path.stat().st_size} bytes, "
        f"but needs at least {needed}; download it again"
    )

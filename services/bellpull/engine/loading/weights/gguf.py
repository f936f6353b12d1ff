"""Reads the header of a GGUF file. `gguf.GGUFReader` needs seconds for a vocabulary."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from bellpull.engine.loading.weights.checkpoint import (
    Checkpoint,
    Tensor,
    WeightsFile,
    check_places,
    corrupt,
    cut_short,
    explain_foreign_file,
)
from bellpull.errors import SetupError

MAX_ITEMS = 1 << 22  # in an array
MAX_ENTRIES = 1 << 17  # keys, or tensors
MAX_HEADER_BYTES = 100 << 20
MAX_DEPTH = 4
SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_LENGTH = struct.Struct("<Q").unpack_from
_NUMBER_TYPES = GGUFReader.gguf_scalar_to_np


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self.at = len(b"GGUF")

    def _skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > MAX_HEADER_BYTES:
            raise corrupt(self._path, f"its header would be over {MAX_HEADER_BYTES >> 20} MiB")
        if self.at > len(self._data):
            raise cut_short(self._path, self.at)
        return start

    def numbers(self, dtype: type[np.generic], count: int) -> list[Any]:
        start = self._skip(count * np.dtype(dtype).itemsize)
        numbers: list[Any] = np.frombuffer(self._data[start : self.at], dtype).tolist()
        return numbers

    def integer(self, dtype: type[np.generic], most: int, what: str) -> int:
        value: int = self.numbers(dtype, 1)[0]
        if value > most:
            raise corrupt(self._path, f"{what} is {value}")
        return value

    def strings(self, count: int) -> list[str]:
        """One tight loop, because a vocabulary has up to a million strings."""
        data, end, found = self._data, self.at, []
        limit = min(len(data), MAX_HEADER_BYTES)
        for _ in range(count):
            start = end + 8
            end = start + _LENGTH(data, end)[0] if start <= limit else start
            if end > limit:
                break
            found.append(data[start:end].decode("utf-8", "replace"))
        self._skip(end - self.at)
        return found

    def string(self) -> str:
        return self.strings(1)[0]

    def kind(self) -> GGUFValueType:
        return GGUFValueType(self.integer(np.uint32, max(GGUFValueType), "a value's type"))

    def value(self, kind: GGUFValueType, depth: int = 0) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind != GGUFValueType.ARRAY:
            return self.numbers(_NUMBER_TYPES[kind], 1)[0]
        if depth == MAX_DEPTH:
            raise corrupt(self._path, "its arrays are nested too deeply")
        kind, count = self.kind(), self.integer(np.uint64, MAX_ITEMS, "an array's length")
        if kind in _NUMBER_TYPES:
            return self.numbers(_NUMBER_TYPES[kind], count)
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        return [self.value(kind, depth + 1) for _ in range(count)]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, shape, type and offset."""
        name = self.string()
        shape = self.numbers(np.uint64, self.integer(np.uint32, 4, "a tensor's rank"))[::-1]
        return name, tuple(shape), self.numbers(np.uint32, 1)[0], self.numbers(np.uint64, 1)[0]


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    opened = WeightsFile(path)
    with opened.reader() as file:
        if not (start := file.read(256)).startswith(b"GGUF"):
            raise explain_foreign_file(path, start, "GGUF")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _Header(path, data)
            if (version := header.numbers(np.uint32, 1)[0]) not in (2, 3):
                raise SetupError(f"{path} is GGUF version {version}; use a file of version 2 or 3")
            tensor_count = header.integer(np.uint64, MAX_ENTRIES, "its tensor count")
            key_count = header.integer(np.uint64, MAX_ENTRIES, "its key count")
            metadata = {header.string(): header.value(header.kind()) for _ in range(key_count)}
            entries = [header.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0:
        raise corrupt(path, "its alignment is not a positive number")
    base = -(-header.at // alignment) * alignment
    tensors = {}
    for name, shape, type_id, offset in entries:
        if type_id not in GGML_QUANT_SIZES:
            raise SetupError(f"{path}: {name!r} has the unknown type {type_id}; use a Q4_K_M file")
        kind = GGMLQuantizationType(type_id)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if shape and shape[-1] % block:
            raise corrupt(path, f"the rows of {name!r} are not whole blocks")
        size = math.prod(shape) // block * block_bytes
        tensors[name] = Tensor(name, opened, base + offset, size, kind.name, shape)
    if len(tensors) != len(entries) or any(offset % alignment for *_, offset in entries):
        raise corrupt(path, "a tensor's name or place is wrong")
    check_places(opened, tensors.values())
    return metadata, tensors


def _parts_of(path: Path) -> list[Path]:
    if (match := SPLIT_NAME.fullmatch(path.name)) is None:
        return [path]
    numbers = range(1, max(int(match[3]), 1) + 1)
    parts = [path.with_name(f"{match[1]}-{n:05}-of-{match[3]}.gguf") for n in numbers]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise SetupError(f"{missing} is missing; a split model needs all its parts in one folder")
    return parts


def read_gguf(path: Path) -> Checkpoint:
    """Any part of a split model opens all of it."""
    first, *others = _parts_of(path)
    metadata, tensors = _read_part(first)
    if metadata.get("general.type") == "adapter":
        raise SetupError(
            f"{path} is a LoRA adapter, which is not applied; merge it into its model with "
            "llama-export-lora, and serve that"
        )
    if metadata.get("split.count", 0) not in (0, 1 + len(others)):
        raise SetupError(
            f"{path} is one part of a split model; keep the parts' names, such as "
            "NAME-00001-of-00003.gguf, so that the others can be found"
        )
    for part in others:
        tensors |= _read_part(part)[1]
    return Checkpoint(first, "gguf", str(metadata.get("general.architecture")), metadata, tensors)

"""Reads the header of a GGUF file. `gguf.GGUFReader` needs seconds for a vocabulary."""

import math
import struct
from collections.abc import Mapping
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
from bellpull.engine.loading.weights.choice import SPLIT_NAME
from bellpull.errors import SetupError

MAX_ITEMS = 1 << 22  # in an array
MAX_ENTRIES = 1 << 17  # keys, or tensors
MAX_HEADER_BYTES = 100 << 20
MAX_DEPTH = 4
FIRST_READ_BYTES = 64 << 10
_COMPANIONS = {"imatrix": "an importance matrix", "mmproj": "an encoder of images or sound"}
_LENGTH = struct.Struct("<Q").unpack_from
_NUMBER_TYPES = GGUFReader.gguf_scalar_to_np


class _Header:
    def __init__(self, file: WeightsFile) -> None:
        self._file = file
        self._path = file.path
        self._data = file.read(0, FIRST_READ_BYTES)
        if not self._data.startswith(b"GGUF"):
            raise explain_foreign_file(file.path, self._data[:256], "GGUF")
        self.at = len(b"GGUF")

    def _read_up_to(self, end: int) -> bytes:
        """A header does not state its size, so what has been read is doubled until it is enough."""
        if end > MAX_HEADER_BYTES:
            raise corrupt(self._path, f"its header would be over {MAX_HEADER_BYTES >> 20} MiB")
        held = len(self._data)
        if end <= self._file.size:
            self._data += self._file.read(held, min(max(end, 2 * held), MAX_HEADER_BYTES) - held)
        if end > len(self._data):
            raise cut_short(self._file, end)
        return self._data

    def _skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > len(self._data):
            self._read_up_to(self.at)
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
        for _ in range(count):
            start = end + 8
            if start > len(data):
                data = self._read_up_to(start)
            end = start + _LENGTH(data, end)[0]
            if end > len(data):
                data = self._read_up_to(end)
            found.append(data[start:end].decode("utf-8", "replace"))
        self.at = end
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


def read_header(file: WeightsFile) -> tuple[dict[str, Any], dict[str, Tensor]]:
    path, header = file.path, _Header(file)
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
        tensors[name] = Tensor(name, file, base + offset, size, kind.name, shape)
    if len(tensors) != len(entries) or any(offset % alignment for *_, offset in entries):
        raise corrupt(path, "a tensor's name or place is wrong")
    check_places(file, tensors.values())
    return metadata, tensors


def _parts_of(path: Path, remote: Mapping[Path, WeightsFile]) -> list[WeightsFile]:
    parts = [path]
    if split := SPLIT_NAME.fullmatch(path.name):
        numbers = range(1, max(int(split[3]), 1) + 1)
        parts = [path.with_name(f"{split[1]}-{n:05}-of-{split[3]}{split[4]}") for n in numbers]
        if missing := next((p for p in parts if p not in remote and not p.is_file()), None):
            raise SetupError(
                f"{missing} is missing; a split model needs all its parts in one folder"
            )
    return [remote.get(part) or WeightsFile(part) for part in parts]


def read_gguf(path: Path, remote: Mapping[Path, WeightsFile] | None = None) -> Checkpoint:
    """Any part of a split model opens all of it. `remote` has those not downloaded yet."""
    first, *others = _parts_of(path, remote or {})
    metadata, tensors = read_header(first)
    if companion := _COMPANIONS.get(str(metadata.get("general.type"))):
        raise SetupError(f"{path} is {companion}, not a model; give -m the model that it goes with")
    if metadata.get("general.type") == "adapter":
        raise SetupError(f"{path} is a LoRA adapter; give it to --lora, and its model to -m")
    if metadata.get("split.count", 0) not in (0, 1 + len(others)):
        raise SetupError(
            f"{path} is one part of a split model; keep the parts' names, such as "
            "NAME-00001-of-00003.gguf, so that the others can be found"
        )
    for part in others:
        tensors |= read_header(part)[1]
    architecture = str(metadata.get("general.architecture"))
    return Checkpoint(first.path, "gguf", architecture, metadata, tensors)

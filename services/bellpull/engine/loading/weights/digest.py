"""A digest of a model's tensors, remembered so that only the first start reads them.

It covers every byte, but for large sets of experts and n-grams. A start need not read those, and
hashing them would take minutes, so they are sampled.
Metadata is left out, so a file whose chat template was edited still has the same weights.
"""

import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

from bellpull.engine.loading.weights.checkpoint import Tensor

READ_BYTES = 1 << 20
LEFT_IN_FILES = re.compile(r"_exps\.|\.experts\.|\.ngram_embedding\.|^per_layer_token_embd\.")
MOST_WHOLE_BYTES = 4 << 30  # of all such tensors together; more are sampled
SAMPLES = 1 << 14  # evenly spread; more if that would pass over a matrix
SAMPLE_BYTES = 4096
FOLDER = "bellpull/digests-v4"

log = logging.getLogger(__name__)


def _described(tensor: Tensor) -> str:
    return f"{tensor.name} {tensor.type} {tensor.shape}"


def _identity(tensor: Tensor) -> str:
    """Changes whenever the tensor may have: no program can write to a file and keep its ctime."""
    s = tensor.file.status
    place = f"{s.st_dev} {s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {tensor.offset}"
    return f"{_described(tensor)} {place}"


def _pieces(tensor: Tensor, step: int, size: int) -> Iterator[tuple[int, int]]:
    """The offset and length of `size` bytes in every `step`."""
    end = tensor.offset + tensor.size
    return ((offset, min(size, end - offset)) for offset in range(tensor.offset, end, step))


def _read(tensor: Tensor, step: int, size: int) -> bytes:
    digest = xxh3_128(_described(tensor).encode())
    for offset, length in _pieces(tensor, step, size):
        digest.update(os.pread(tensor.file.handle.fd, length, offset))
    return digest.digest()


def _longest_step(tensor: Tensor) -> int:
    """A fine-tune may change only some experts, so each matrix of a stack needs a sample."""
    experts = max(1, tensor.shape[0]) if len(tensor.shape) > 2 else 1
    return max(SAMPLE_BYTES, tensor.size // experts // (2 if "gate_up" in tensor.name else 1))


def _read_all(tensors: list[Tensor]) -> Iterator[bytes]:
    sampled = [tensor for tensor in tensors if LEFT_IN_FILES.search(tensor.name)]
    if (total := sum(tensor.size for tensor in sampled)) <= MOST_WHOLE_BYTES:
        sampled = []
    steps = {tensor.name: min(total // SAMPLES, _longest_step(tensor)) for tensor in sampled}
    for tensor in sampled:  # so that the disk has many reads to work on at once
        for offset, length in _pieces(tensor, steps[tensor.name], SAMPLE_BYTES):
            os.posix_fadvise(tensor.file.handle.fd, offset, length, os.POSIX_FADV_WILLNEED)
    yield from (_read(tensor, steps[tensor.name], SAMPLE_BYTES) for tensor in sampled)
    yield from (_read(t, READ_BYTES, READ_BYTES) for t in tensors if t.name not in steps)


def digest_of(tensors: Collection[Tensor]) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    note = cache / FOLDER / xxh3_128("\n".join(map(_identity, tensors)).encode()).hexdigest()
    with suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{32}", known := note.read_text()):
            return known
    in_order = sorted(tensors, key=lambda tensor: (tensor.path, tensor.offset))
    digest = xxh3_128(b"".join(sorted(_read_all(in_order)))).hexdigest()
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    except OSError as error:
        log.info("every start reads the weights for their digest; set XDG_CACHE_HOME: %s", error)
    return digest

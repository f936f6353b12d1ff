"""A digest of every byte of a model's tensors, remembered so that only the first start reads them.

Metadata is left out, so a file whose chat template was edited still has the same weights.
"""

import logging
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

from bellpull.engine.loading.weights.checkpoint import Tensor

READ_BYTES = 1 << 20
FOLDER = "bellpull/digests-v1"

log = logging.getLogger(__name__)


def _described(tensor: Tensor) -> str:
    return f"{tensor.name} {tensor.type} {tensor.shape}"


def _identity(tensor: Tensor) -> str:
    """Changes whenever the tensor may have: no program can write to a file and keep its ctime."""
    s = tensor.file.status
    place = f"{s.st_dev} {s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {tensor.offset}"
    return f"{_described(tensor)} {place}"


def _read(tensor: Tensor) -> bytes:
    digest, end = xxh3_128(_described(tensor).encode()), tensor.offset + tensor.size
    for offset in range(tensor.offset, end, READ_BYTES):
        digest.update(os.pread(tensor.file.handle.fd, min(READ_BYTES, end - offset), offset))
    return digest.digest()


def digest_of(tensors: Collection[Tensor]) -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    note = cache / FOLDER / xxh3_128("\n".join(map(_identity, tensors)).encode()).hexdigest()
    with suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{32}", known := note.read_text()):
            return known
    in_order = sorted(tensors, key=lambda tensor: (tensor.path, tensor.offset))
    digest = xxh3_128(b"".join(sorted(map(_read, in_order)))).hexdigest()
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    except OSError as error:
        log.info("every start reads the weights for their digest; set XDG_CACHE_HOME: %s", error)
    return digest

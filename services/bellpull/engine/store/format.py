"""Version 1 of the stored pages' format: an entry's key, and the header before its contents."""

import struct
from hashlib import blake2b

from xxhash import xxh3_128

from bellpull.engine.store.base import Parts
from bellpull_schemas.window import Pool

VERSION = 1
_MAGIC = b"BELLPULL"
_HEADER = struct.Struct("<8sIQ16s")  # the magic, the version, the contents' length, a checksum
HEADER_BYTES = _HEADER.size


def key_of(fingerprint: str, pool: Pool, page_hash: bytes) -> bytes:
    """The page's hash names the tenant and the tokens, and the fingerprint all the rest."""
    return blake2b(page_hash + bytes([pool]) + fingerprint.encode(), digest_size=16).digest()


def header_of(key: bytes, parts: Parts) -> bytes:
    """The checksum covers the key, so that an entry under another's name counts as damaged."""
    checksum = xxh3_128(key)
    for part in parts:
        checksum.update(part)
    return _HEADER.pack(_MAGIC, VERSION, sum(map(len, parts)), checksum.digest())


def is_whole(key: bytes, header: bytes, parts: Parts, sizes: list[int]) -> bool:
    return [len(part) for part in parts] == sizes and header == header_of(key, parts)

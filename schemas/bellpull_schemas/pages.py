"""Chained page hashes, by which a prompt is matched with what an engine holds."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

from bellpull_schemas.messages import AdapterUse, Tile

PAGE_TOKENS = 16


def cache_scope(tenant: str, adapters: Sequence[AdapterUse]) -> str:
    """What a chain starts from. Sequences share pages only within one."""
    return "".join([tenant, *(f"\0{use.digest}*{use.scale!r}" for use in adapters)])


def extend_chain(
    chain: list[bytes], scope: str, tokens: Sequence[int], images: Sequence[Tile] = ()
) -> None:
    """Appends a hash for each whole page of `tokens` that the chain does not cover yet."""
    for start in range(len(chain) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        before = chain[-1] if chain else blake2b(scope.encode(), digest_size=16).digest()
        page = array("I", tokens[start : start + PAGE_TOKENS]).tobytes()
        # All images have the same placeholder tokens, so their digests are hashed too.
        for tile in images:
            if 0 <= tile.position - start < PAGE_TOKENS:
                page += bytes([tile.position - start]) + tile.digest
        chain.append(blake2b(before + page, digest_size=16).digest())


def short_hash(page_hash: bytes) -> int:
    """The form on the bus. A collision there costs a poor placement, never a wrong page."""
    return int.from_bytes(page_hash[:8], "little")


def short_id(name: str) -> int:
    """Names an owner or a request in a snapshot. A collision would merge two fair shares."""
    return short_hash(blake2b(name.encode(), digest_size=8).digest())


def short_chain(scope: str, tokens: Sequence[int], images: Sequence[Tile] = ()) -> list[int]:
    chain: list[bytes] = []
    extend_chain(chain, scope, tokens, images)
    return [short_hash(page_hash) for page_hash in chain]

"""A store is a map from keys to contents. A key's contents never change, and it may forget any."""

from typing import Protocol

Parts = list[bytes]  # an entry's contents, cut where one stage's layers end


class StoreError(Exception):
    """The store cannot be used now. The message names the cause and the fix."""


class Store(Protocol):
    size: int  # the most bytes that it holds

    async def find(self, keys: list[bytes]) -> list[bool]: ...

    async def keep(self, keys: list[bytes]) -> list[bool]:
        """Marks them as used. False for each that must be written, or it would soon be gone."""

    async def read(self, keys: list[bytes], sizes: list[int]) -> list[Parts | None]:
        """In parts of these sizes. None for an entry that is missing or damaged."""

    async def write(self, entries: dict[bytes, Parts]) -> float:
        """Returns the processor time that it took, with an estimate of any server's."""

    async def close(self) -> None: ...

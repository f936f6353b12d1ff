"""A store on the simulated clock, which can be slow, broken or forgetful."""

import asyncio

from bellpull.engine.store.base import StoreError


class ToyStore:
    size = 1 << 30

    def __init__(self):
        self.entries = {}
        self.answer_s = self.entry_s = 0.0001
        self.is_broken = False
        self.reads = self.writes = 0

    async def _wait(self, entries=0):
        await asyncio.sleep(self.answer_s + entries * self.entry_s)
        if self.is_broken:
            raise StoreError("a broken store")

    async def find(self, keys):
        await self._wait()
        return [key in self.entries for key in keys]

    keep = find

    async def read(self, keys, sizes):
        await self._wait(len(keys))
        self.reads += len(keys)
        return [self._cut(self.entries.get(key), sizes) for key in keys]

    def _cut(self, whole, sizes):
        if whole is None or len(whole) != sum(sizes):
            return None
        return [whole[sum(sizes[:n]) :][:size] for n, size in enumerate(sizes)]

    async def write(self, entries):
        await self._wait(len(entries))
        self.writes += len(entries)
        self.entries |= {key: b"".join(parts) for key, parts in entries.items()}
        return 0.0

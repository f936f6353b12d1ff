import asyncio

from bellpull.bus.base import Bus, Headers


class MemoryBus(Bus):
    """For services in one process. Messages are still encoded, so no object is shared."""

    def _send(self, subject: str, data: bytes, headers: Headers) -> None:
        asyncio.get_running_loop().call_soon(self.deliver, subject, data, headers)

    def open(self) -> None:
        pass

    async def close(self) -> None:
        await asyncio.sleep(0)

"""Keeps work on large inputs away from the event loop, and from everybody's small inputs."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from bellpull.gateway.errors import ApiError

# Less than this is done sooner than a thread would wake.
SMALL = 4 << 10
LARGE = 128 << 10
MOST_LARGE_WAITING = 64

T = TypeVar("T")

_large_lane = ThreadPoolExecutor(1, "large")
_large_waiting: set[asyncio.Future[Any]] = set()


def refuse_if_crowded(size: int) -> None:
    if size >= LARGE and len(_large_waiting) >= MOST_LARGE_WAITING:
        message = f"{MOST_LARGE_WAITING} large requests are waiting to be read; retry shortly"
        raise ApiError(429, message, "queue_full")


async def offload(size: int, work: Callable[[], T]) -> T:
    """`size` is roughly the bytes that the work goes through."""
    if size < SMALL:
        return work()
    if size < LARGE:
        return await asyncio.to_thread(work)
    future: asyncio.Future[T] = asyncio.get_running_loop().run_in_executor(_large_lane, work)
    _large_waiting.add(future)
    future.add_done_callback(_large_waiting.discard)
    return await future

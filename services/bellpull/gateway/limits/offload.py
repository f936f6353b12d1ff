"""Keeps work on large inputs away from the event loop, and from everybody's small inputs."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.context import request_context

# In bytes. Work on less than SMALL is done sooner than a thread would wake.
SMALL = 4 << 10
LARGE = 128 << 10

T = TypeVar("T")


class FairThreadPool:
    """Threads at which owners take turns. No owner gets them all, so a flood delays nobody else.

    They are few because each competes with the event loop for the GIL.
    """

    def __init__(self, threads: int, purpose: str, max_waiting: int | None = None) -> None:
        self._turns = Budget(threads - 1, threads, purpose, max_waiting)
        self._threads = ThreadPoolExecutor(threads, "offload")

    async def run(self, work: Callable[[], T]) -> T:
        turn = await self._turns.take(request_context().client.owner)
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        running = loop.run_in_executor(self._threads, context.run, work)
        running.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(running)  # a thread cannot be cancelled


_small_pool = FairThreadPool(3, "to be read")
_large_pool = FairThreadPool(2, "to be read")


async def offload(size: int, work: Callable[[], T]) -> T:
    """`size` is roughly the bytes that the work goes through."""
    if size < SMALL:
        return work()
    return await (_small_pool if size < LARGE else _large_pool).run(work)


async def on_body(work: Callable[[], T], least: int = 0) -> T:
    """For work that may go through all of the request's body."""
    return await offload(max(least, request_context().body_bytes), work)

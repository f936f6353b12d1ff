"""Keeps work on large inputs away from the event loop, and from everybody's small inputs."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bellpull.gateway.limits.budget import Budget
from bellpull.gateway.limits.visit import current

# Less than this is done sooner than a thread would wake.
SMALL = 4 << 10
LARGE = 128 << 10

T = TypeVar("T")


class Lane:
    """Threads at which owners take turns. No owner gets them all, so a flood delays nobody else.

    They are few because each competes with the event loop for the GIL.
    """

    def __init__(self, threads: int, purpose: str, most_waiting: int | None = None) -> None:
        self._turns = Budget(threads - 1, threads, purpose, most_waiting)
        self._threads = ThreadPoolExecutor(threads, "lane")

    async def run(self, work: Callable[[], T]) -> T:
        turn = await self._turns.take(current().client.owner)
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        running = loop.run_in_executor(self._threads, context.run, work)
        running.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(running)  # a thread cannot be cancelled


_small_lane = Lane(3, "to be read")
_large_lane = Lane(2, "to be read")


async def offload(size: int, work: Callable[[], T]) -> T:
    """`size` is roughly the bytes that the work goes through."""
    if size < SMALL:
        return work()
    return await (_small_lane if size < LARGE else _large_lane).run(work)


async def on_body(work: Callable[[], T], least: int = 0) -> T:
    """For work that may go through all of the request's body."""
    return await offload(max(least, current().body_bytes), work)

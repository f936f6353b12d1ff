"""Tells the gateways of an engine that is still loading its model, or has failed to."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from bellpull.bus.base import Bus, Ticker
from bellpull.errors import SetupError
from bellpull_schemas import subjects
from bellpull_schemas.messages import EngineLoading

# A mistyped path fails before the bus is connected.
CONNECT_WAIT_S = 1.0

T = TypeVar("T")


async def announced(
    bus: Bus, model: str, loading: Awaitable[T], waits_for: Callable[[], str] = str
) -> T:
    ticker = Ticker(lambda: bus.publish(subjects.LOADING, EngineLoading(model, "", waits_for())))
    try:
        return await loading
    except SetupError as error:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CONNECT_WAIT_S):
                while not bus.is_connected:
                    await asyncio.sleep(0.01)
        bus.publish(subjects.LOADING, EngineLoading(model, str(error)))
        raise
    finally:
        ticker.stop()

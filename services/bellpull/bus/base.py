"""The interface between services: at most once, and never blocking the sender."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from bellpull_schemas import codec
from bellpull_schemas.messages import TICK_S, Message

Headers = Mapping[str, str]
Handler = Callable[[Message, Headers], None]

log = logging.getLogger(__name__)


class Bus(ABC):
    """A subscription is in force before anything that is published after it has been sent."""

    def __init__(self) -> None:
        self._handlers: dict[str, list[Handler]] = {}

    @property
    def is_connected(self) -> bool:
        return True

    @property
    def address(self) -> str:
        """Of the broker, without credentials. Empty if there is none."""
        return ""

    async def lacks_subscriber(self, subject: str, message: Message) -> bool:
        """Sends the message. True only if it is certain that nobody is there to get it."""
        return False

    def subscribe(self, subject: str, handler: Handler) -> None:
        # A new list, since a handler of the old one may be running.
        self._handlers[subject] = [*self._handlers.get(subject, ()), handler]

    def unsubscribe(self, subject: str, handler: Handler) -> None:
        if others := [other for other in self._handlers.pop(subject, ()) if other != handler]:
            self._handlers[subject] = others

    def publish(self, subject: str, message: Message, headers: Headers | None = None) -> int:
        """Returns the message's size in bytes."""
        data = codec.encode(message)
        self._send(subject, data, headers or {})
        return len(data)

    def deliver(self, subject: str, data: bytes, headers: Headers) -> None:
        handlers = self._handlers.get(subject)
        if not handlers:
            return
        try:
            message = codec.decode(data)
        except codec.DecodeError as error:
            log.warning("dropped a message on %s: %s", subject, error)
            return
        for handler in handlers:
            try:
                handler(message, headers)
            except Exception:
                log.exception("could not handle a %s on %s", type(message).__name__, subject)

    @abstractmethod
    def _send(self, subject: str, data: bytes, headers: Headers) -> None: ...

    @abstractmethod
    def open(self) -> None:
        """Starts to connect, and keeps the connection up until `close`."""

    @abstractmethod
    async def close(self) -> None:
        """Sends what was published, if it can do so quickly."""


class Ticker:
    """Calls `tick` at once and then every TICK_S. Ticks that were missed are not made up."""

    def __init__(self, tick: Callable[[], object]) -> None:
        self._tick = tick
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.Handle = self._loop.call_soon(self._run)

    def _run(self) -> None:
        self._handle = self._loop.call_later(TICK_S, self._run)
        self._tick()

    def stop(self) -> None:
        self._handle.cancel()

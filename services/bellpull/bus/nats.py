"""The bus on core NATS."""

import asyncio
import contextlib
import logging
import random
import ssl
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError, NoServersError

from bellpull.bus.base import Bus, Handler, Headers
from bellpull.bus.parts import MAX_MESSAGE_BYTES, Joiner, cut
from bellpull.errors import SetupError
from bellpull_schemas import codec
from bellpull_schemas.messages import Message

log = logging.getLogger(__name__)

RETRY_S = 0.2
NO_RESPONDERS_WAIT_S = 1.0
MAX_OUTBOX_BYTES = 2 * MAX_MESSAGE_BYTES


def tls_context(ca: Path | None, cert: Path | None, key: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca)
        if cert:
            context.load_cert_chain(cert, key)
    except OSError as error:
        raise SetupError(f"cannot read --nats-ca, --nats-cert or --nats-key: {error}") from None
    return context


class NatsServer:
    """One entry of --nats. Its `address` has no credentials, so it may be logged."""

    def __init__(self, url: str, login: str = "") -> None:
        try:
            parts = urlsplit(url if "://" in url else f"nats://{url}")
            if parts.scheme not in ("nats", "tls") or not parts.hostname:
                raise ValueError
            port = parts.port or 4222
        except ValueError:
            raise SetupError(
                "--nats takes URLs like nats://host:4222 or tls://user:password@host:4222, "
                "with any special character of a password percent-encoded"
            ) from None
        host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        self.address = f"{parts.scheme}://{host}:{port}"
        self.needs_tls = parts.scheme == "tls"
        user, _, password = login.partition(":")
        self.user = unquote(parts.username or "") or user or None
        self.password = unquote(parts.password or "") or password or None


class NatsBus(Bus):
    """Tries each server in turn, for ever, whenever it has no connection.

    What is published while there is no connection is dropped, not sent late: by then it would be
    stale, and the services recover from a loss anyway.
    """

    def __init__(
        self, urls: Sequence[str], tls: ssl.SSLContext | None = None, login: str = ""
    ) -> None:
        super().__init__()
        self._servers = [NatsServer(url, login) for url in urls]
        random.shuffle(self._servers)
        self._tls = tls
        self._client: Client | None = None
        self._address = ""  # of the server that it is connected to
        self._outbox: deque[tuple[str, bytes, Headers]] = deque()
        self._outbox_bytes = 0
        self._wake = asyncio.Event()
        self._joiner = Joiner()
        self._problems: set[str] = set()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    @property
    def client(self) -> Client | None:
        """For JetStream, while there is a connection."""
        return self._client

    @property
    def address(self) -> str:
        return self._address if self._client else ", ".join(s.address for s in self._servers)

    async def lacks_subscriber(self, subject: str, message: Message) -> bool:
        """A NATS server answers a request itself when nobody subscribes to its subject."""
        if self._client:
            try:
                await self._client.request(subject, codec.encode(message), NO_RESPONDERS_WAIT_S)
            except (NatsError, OSError) as error:
                return isinstance(error, NoRespondersError)
        return False

    def subscribe(self, subject: str, handler: Handler) -> None:
        super().subscribe(subject, handler)
        self._wake.set()

    def unsubscribe(self, subject: str, handler: Handler) -> None:
        super().unsubscribe(subject, handler)
        self._wake.set()

    def open(self) -> None:
        self._task = asyncio.create_task(self._stay_connected())

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError, NatsError, OSError):
            async with asyncio.timeout(1):
                while self._outbox and self._client:
                    await asyncio.sleep(0.01)
                if self._client:
                    await self._client.flush()
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _send(self, subject: str, data: bytes, headers: Headers) -> None:
        if self._client is None:
            return
        if len(data) > MAX_MESSAGE_BYTES or self._outbox_bytes + len(data) > MAX_OUTBOX_BYTES:
            self._report(f"dropping messages: more than {MAX_MESSAGE_BYTES >> 20} MiB are unsent")
            return
        self._outbox.append((subject, data, headers))
        self._outbox_bytes += len(data)
        self._wake.set()

    def _report(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.add(problem)
            log.warning("%s", problem)

    def _report_error(self, server: NatsServer, error: Exception) -> None:
        cause = str(error) or type(error).__name__
        self._report(f"NATS at {server.address}: {cause}; still trying")

    async def _stay_connected(self) -> None:
        while True:
            for server in self._servers:
                client = Client()
                try:
                    await self._serve(client, server)
                except NoServersError:
                    pass  # the cause has been reported already
                except Exception as error:  # whatever it is, giving up would be worse
                    self._report_error(server, error)
                finally:
                    self._client = None
                    self._outbox.clear()
                    self._outbox_bytes = 0
                    with contextlib.suppress(Exception):
                        await asyncio.wait_for(client.close(), 0.5)
            await asyncio.sleep(RETRY_S)

    async def _serve(self, client: Client, server: NatsServer) -> None:
        lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def on_error(error: Exception) -> None:
            self._report_error(server, error)

        async def on_closed() -> None:
            if not lost.done():
                lost.set_result(None)

        await client.connect(
            server.address,
            name="bellpull",
            allow_reconnect=False,
            max_reconnect_attempts=1,  # it governs the first connection too
            reconnect_time_wait=0,
            connect_timeout=2,
            ping_interval=1,  # the default of two minutes would hide a dead link
            max_outstanding_pings=3,
            error_cb=on_error,
            closed_cb=on_closed,
            tls=self._tls or (ssl.create_default_context() if server.needs_tls else None),
            user=server.user if server.password else None,
            password=server.password,
            token=None if server.password else server.user,
        )
        subscriptions: dict[str, Subscription] = {}
        await self._follow_handlers(client, subscriptions)
        self._client, self._address = client, server.address
        self._problems.clear()
        log.info("connected to NATS at %s", server.address)
        writer = asyncio.create_task(self._write(client, subscriptions))
        try:
            await asyncio.wait([writer, lost], return_when=asyncio.FIRST_COMPLETED)
        finally:
            writer.cancel()
        if writer.done():
            writer.result()
        raise ConnectionError("the connection was lost")

    async def _follow_handlers(
        self, client: Client, subscriptions: dict[str, Subscription]
    ) -> None:
        while subscriptions.keys() != self._handlers.keys():
            subject = min(subscriptions.keys() ^ self._handlers.keys())
            if subject in subscriptions:
                await subscriptions.pop(subject).unsubscribe()
            else:
                subscriptions[subject] = await client.subscribe(subject, cb=self._receive)

    async def _write(self, client: Client, subscriptions: dict[str, Subscription]) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while True:
                await self._follow_handlers(client, subscriptions)
                if not self._outbox:
                    break
                subject, data, headers = self._outbox[0]
                for part, part_headers in cut(data, headers, client.max_payload):
                    await client.publish(subject, part, headers=part_headers or None)
                self._outbox.popleft()
                self._outbox_bytes -= len(data)

    async def _receive(self, received: Msg) -> None:
        headers = received.headers or {}
        if (data := self._joiner.add(received.data, headers)) is not None:
            self.deliver(received.subject, data, headers)

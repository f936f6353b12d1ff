"""Serves the gateway's application on a socket."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import uvicorn

from bellpull.errors import SetupError
from bellpull.gateway.errors import unavailable
from bellpull.gateway.http.app import make_app
from bellpull.gateway.http.connections import KEEP_ALIVE_S, UNSENT_BYTES, Connection, Connections
from bellpull.gateway.service import Gateway

BACKLOG = 4096


def listen(host: str, port: int, is_only: bool = True) -> socket.socket:
    """`::` takes IPv4 too, unless it is one of several addresses."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4, if it has both
        both = is_only and address[0] == "::"
        listener = socket.create_server(
            address, family=family, backlog=BACKLOG, dualstack_ipv6=both
        )
    except (OSError, ValueError) as error:
        is_port = getattr(error, "errno", 0) in (errno.EADDRINUSE, errno.EACCES)
        flag = "--port" if is_port else "--host"
        message = f"cannot listen on {host}:{port}: {error}; choose another {flag}"
        raise SetupError(message) from None
    # A Python built against old headers, as conda's is, has no name for Linux's number.
    listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, "TCP_NOTSENT_LOWAT", 25), UNSENT_BYTES)
    return listener


def listen_on_all(hosts: Sequence[str], port: int) -> list[socket.socket]:
    if not hosts or any(host.endswith(".sock") for host in hosts):
        raise SetupError("--host takes IP addresses and host names, and no Unix socket")
    first = listen(hosts[0], port, is_only=len(hosts) == 1)
    return [first, *(listen(host, first.getsockname()[1], is_only=False) for host in hosts[1:])]


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles signals, for all of its services


class HttpServer:
    def __init__(self, gateway: Gateway, *listeners: socket.socket) -> None:
        self._gateway = gateway
        connections = Connections(gateway.settings.max_connections, gateway.tracer)
        protocol: Any = partial(Connection, connections)
        config = uvicorn.Config(
            make_app(gateway),
            http=protocol,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=int(KEEP_ALIVE_S),
        )
        self._server = _Uvicorn(config)
        self._task = asyncio.create_task(self._server.serve(list(listeners)))
        host, port = listeners[0].getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def drain(self, timeout_s: float) -> None:
        """Fails /health until a proxy has noticed, and then waits for the requests in progress."""
        self._gateway.begin_drain()
        delay_s = min(self._gateway.settings.drain_delay_s, timeout_s)
        await asyncio.sleep(delay_s)
        await self._stop_listening(timeout_s - delay_s)

    async def _stop_listening(self, timeout_s: float) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._task], timeout=timeout_s)

    async def close(self) -> None:
        message = "the gateway shut down before the reply was complete; retry"
        self._gateway.begin_drain()
        self._gateway.is_closing = True
        self._gateway.requests.fail_all(unavailable(message))
        await self._stop_listening(1.0)
        self._server.force_exit = True
        await asyncio.wait([self._task], timeout=1.0)

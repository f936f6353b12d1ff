"""An engine's end of the socket to its grammar process."""

import asyncio
import logging
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from bellpull.engine.grammar.protocol import HEADER_BYTES, Answer, Orders, Setup, framed

COMMAND = (sys.executable, "-P", "-m", "bellpull.engine.grammar.worker")
READ_BYTES = 1 << 18

log = logging.getLogger(__name__)


class GrammarProcess:
    def __init__(
        self, setup: Setup, on_answer: Callable[[Answer], None], on_death: Callable[[], None]
    ) -> None:
        self._on_answer = on_answer
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._unsent, self._unread = bytearray(framed(setup)), bytearray()
        self._decoder = msgspec.msgpack.Decoder(Answer)
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._process: subprocess.Popen[bytes] | None = None
        with theirs:
            try:
                # In a session of its own, so that it outlives a Ctrl-C while the engine drains.
                self._process = subprocess.Popen(
                    COMMAND, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True
                )
                log.info("grammars run in process %d", self._process.pid)
            except OSError as error:  # the socket's end then counts as its death
                log.warning("cannot start the grammar process: %s", error)
        self._loop.add_reader(self._socket, self._read)

    def send(self, orders: Orders) -> None:
        self._unsent += framed(orders)
        self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._socket, self._write)
        else:
            self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(READ_BYTES)
        if not data:
            self.close()
            log.warning("the grammar process has ended")
            self._on_death()
        unread = self._unread
        unread += data
        while len(unread) >= (end := HEADER_BYTES + int.from_bytes(unread[:HEADER_BYTES])):
            answer = self._decoder.decode(unread[HEADER_BYTES:end])
            del unread[:end]
            self._on_answer(answer)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self._unread.clear()
        if self._process:
            self._process.kill()
            self._process.wait()

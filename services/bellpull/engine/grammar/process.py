"""An engine's end of the socket to its grammar process."""

import asyncio
import logging
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec
import psutil

from bellpull.engine.grammar.protocol import ALIVE, HEADER_BYTES, Answer, Orders, Setup, framed
from bellpull_schemas.messages import TICK_S

COMMAND = (sys.executable, "-P", "-m", "bellpull.engine.grammar.worker")
READ_BYTES = 1 << 18
HANG_TICKS = round(3 / TICK_S)
# While it builds its tokenizer it can say nothing, so its use of the processor is the sign of life.
MOST_STARTING_S = 60

log = logging.getLogger(__name__)


class GrammarProcess:
    def __init__(
        self, setup: Setup, on_answer: Callable[[Answer], None], on_death: Callable[[], None]
    ) -> None:
        self._on_answer = on_answer
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._unsent, self._unread = bytearray(framed(setup)), bytearray()
        self._silent_ticks = 0
        self._starting_s: float | None = 0.0  # of processor time; None once it is ready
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
            self._end("has ended")
        unread = self._unread
        unread += data
        while len(unread) >= (end := HEADER_BYTES + int.from_bytes(unread[:HEADER_BYTES])):
            answer = self._decoder.decode(unread[HEADER_BYTES:end])
            del unread[:end]
            if answer == ALIVE:
                self._silent_ticks, self._starting_s = 0, None
            else:
                self._on_answer(answer)

    def tick(self, is_awaited: bool) -> None:
        self._silent_ticks = self._silent_ticks + 1 if is_awaited else 0
        if self._starting_s is not None and self._process:
            with suppress(psutil.Error, OSError):
                used_s = sum(psutil.Process(self._process.pid).cpu_times()[:2])
                if self._starting_s < used_s < MOST_STARTING_S:
                    self._silent_ticks, self._starting_s = 0, used_s
        if self._silent_ticks > HANG_TICKS:
            self._end("is hung")

    def _end(self, why: str) -> None:
        self.close()
        log.warning("the grammar process %s", why)
        self._on_death()

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        self._unread.clear()
        if self._process:
            self._process.kill()
            self._process.wait()

"""A service's side of the socket to a worker. Sending and receiving never block."""

import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

from bellpull.bus.silence import Silence
from bellpull.workers.child import HEADER_BYTES, framed
from bellpull_schemas.messages import TICK_S

HANG_TICKS = round(3 / TICK_S)
READ_BYTES = 1 << 18


def command_for(module: str) -> tuple[str, ...]:
    return (sys.executable, "-P", "-m", module)


class WorkerProcess:
    def __init__(self, command: Sequence[str]) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        with theirs:
            # Not the event loop's subprocesses: uvloop forks, which is slow beside a loaded model.
            # In a session of its own, so that it outlives a Ctrl-C while the service drains.
            self.popen = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True
            )
        self.unsent = bytearray()
        self._unread = bytearray()
        self._cpu_s = 0.0
        self._silence = Silence[WorkerProcess](HANG_TICKS)
        self._silence.heard(self)

    def send(self, message: bytes) -> None:
        """While some of it is left in `unsent`, call `flush` whenever the socket is writable."""
        self.unsent += framed(message)
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # `receive` reports the worker's end
            self.unsent.clear()

    def receive(self) -> list[bytes] | None:
        """Call when the socket is readable. The whole answers so far; None if the worker ended."""
        data, unread, answers = b"", self._unread, []
        with suppress(ConnectionError):
            data = self.socket.recv(READ_BYTES)
        if not data:
            return None
        self._silence.heard(self)
        unread += data
        while len(unread) >= (end := HEADER_BYTES + int.from_bytes(unread[:HEADER_BYTES])):
            answers.append(bytes(unread[HEADER_BYTES:end]))
            del unread[:end]
        return answers

    def tick(self, is_awaited: bool) -> bool:
        """Whether it is hung: awaited for HANG_TICKS, with no answer and no processor time used."""
        if not is_awaited or self._has_run():
            self._silence.heard(self)
        return bool(self._silence.tick())

    def _has_run(self) -> bool:
        before = self._cpu_s
        with suppress(psutil.Error, OSError):
            self._cpu_s = sum(psutil.Process(self.popen.pid).cpu_times()[:2])
        return self._cpu_s != before

    def close(self) -> None:
        self.socket.close()
        self.popen.kill()
        self.popen.wait()

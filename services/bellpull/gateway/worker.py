"""Helper processes, for work that could crash the gateway or keep the GIL from its streams."""

import contextlib
import logging
import queue
import select
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

import psutil

from bellpull.gateway.limits.offload import Lane

MOST_WAITING = 256
# The processes limit their own processor time. One that uses none for this long is hung.
HANG_S = 3
READ_BYTES = 1 << 18

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Process:
    """It answers a line with a line, and ends with its input."""

    def __init__(self, module: str) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # Not the event loop's subprocesses: uvloop forks, which is slow beside a loaded model.
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                start_new_session=True,  # Ctrl-C is for the gateway
            )
        self._socket.setblocking(False)

    def _used_s(self) -> float:
        return float(sum(psutil.Process(self.popen.pid).cpu_times()[:2]))

    def _wait(self, event: int) -> None:
        poll, used_s, idle_s = select.poll(), -1.0, 0
        poll.register(self._socket, event)
        while not poll.poll(1000):
            before, used_s = used_s, self._used_s()
            if (idle_s := idle_s + 1 if used_s == before else 1) == HANG_S:
                raise TimeoutError

    def ask(self, line: bytes) -> bytes:
        unsent, answer = memoryview(line + b"\n"), bytearray()
        while unsent:
            self._wait(select.POLLOUT)
            unsent = unsent[self._socket.send(unsent) :]
        while not answer.endswith(b"\n"):
            self._wait(select.POLLIN)
            if not (more := self._socket.recv(READ_BYTES)):
                raise ConnectionError
            answer += more
        return bytes(answer)

    def end(self) -> None:
        self._socket.close()
        self.popen.kill()
        self.popen.wait()


class Worker:
    """A process starts when it is first needed, and a second when two owners need one at once."""

    def __init__(self, module: str, purpose: str, most_waiting: int = MOST_WAITING) -> None:
        self._module = module
        self._lane = Lane(2, purpose, most_waiting)
        self._idle: queue.LifoQueue[_Process] = queue.LifoQueue()

    async def run(self, work: Callable[[], T]) -> T:
        """The work may `ask`."""
        return await self._lane.run(work)

    def _process(self) -> _Process:
        with contextlib.suppress(queue.Empty):
            while (process := self._idle.get_nowait()).popen.poll() is not None:
                process.end()
            return process
        return _Process(self._module)

    def ask(self, line: bytes) -> bytes | None:
        """None if the process died of it, or if a second process hung too."""
        for process in (self._process, lambda: _Process(self._module)):
            running = process()
            try:
                answer = running.ask(line)
            except TimeoutError:
                log.warning("%s is hung, and is replaced", self._module)
                running.end()
            except (ConnectionError, psutil.Error):
                running.end()
                break
            else:
                self._idle.put(running)
                return answer
        return None

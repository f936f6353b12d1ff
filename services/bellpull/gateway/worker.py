"""A helper process, for work that could crash the gateway or keep the GIL from its streams."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bellpull.gateway.errors import ApiError

MOST_WAITING = 256

T = TypeVar("T")


class Worker:
    """It starts when it is first needed, answers a line with a line, and ends with its input."""

    def __init__(self, module: str, purpose: str, most_waiting: int = MOST_WAITING) -> None:
        self._command = [sys.executable, "-P", "-m", module]
        self._purpose = purpose
        self._most_waiting = most_waiting
        self._lane = ThreadPoolExecutor(1, module)
        self._process: subprocess.Popen[bytes] | None = None
        self._waiting = 0

    async def run(self, work: Callable[[], T]) -> T:
        """One work at a time, which may `ask`."""
        if self._waiting >= self._most_waiting:
            message = f"{self._most_waiting} requests are waiting {self._purpose}; retry shortly"
            raise ApiError(429, message, "queue_full")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._lane, work)
        finally:
            self._waiting -= 1

    def ask(self, line: bytes) -> bytes | None:
        """None if the process died of it."""
        if self._process is None or self._process.poll() is not None:
            # Not the event loop's subprocesses: uvloop forks, which is slow beside a loaded model.
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the gateway
            )
        process = self._process
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(line + b"\n")
            process.stdin.flush()
            if (answer := process.stdout.readline()).endswith(b"\n"):
                return answer
        process.kill()
        process.wait()
        return None

"""Renders Markdown in a process of its own, where it cannot keep the GIL from the streams."""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec

from bellpull.gateway.errors import ApiError

MOST_WAITING = 32


class Renderer:
    """The worker starts with the first text, and ends when its pipe closes."""

    def __init__(self) -> None:
        self._lane = ThreadPoolExecutor(1, "render")
        self._worker: subprocess.Popen[bytes] | None = None
        self._waiting = 0

    async def render(self, texts: list[str]) -> bytes:
        """The JSON of the reply."""
        if self._waiting >= MOST_WAITING:
            message = f"{MOST_WAITING} requests are waiting to be rendered; retry shortly"
            raise ApiError(429, message, "queue_full")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._lane, self._ask, texts)
        finally:
            self._waiting -= 1

    def _ask(self, texts: list[str]) -> bytes:
        if self._worker is None or self._worker.poll() is not None:
            # Not the event loop's subprocesses: uvloop forks, which is slow beside a loaded model.
            self._worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "bellpull.gateway.web.markdown"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the gateway
            )
        worker = self._worker
        assert worker.stdin
        assert worker.stdout
        with contextlib.suppress(BrokenPipeError):
            worker.stdin.write(msgspec.json.encode(texts) + b"\n")
            worker.stdin.flush()
            if (line := worker.stdout.readline()).endswith(b"\n"):
                return line
        raise ApiError(503, "the Markdown worker ended; retry", "unavailable")

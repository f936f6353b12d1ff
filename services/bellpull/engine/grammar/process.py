"""An engine's end of the pipes to its grammar process, which starts with the first grammar."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from bellpull.engine.grammar.protocol import HEADER_BYTES, Answer, Orders, Setup, framed

COMMAND = (sys.executable, "-P", "-m", "bellpull.engine.grammar.worker")

log = logging.getLogger(__name__)


class GrammarProcess:
    def __init__(
        self, setup: Setup, on_answer: Callable[[Answer], None], on_death: Callable[[], None]
    ) -> None:
        self._on_answer = on_answer
        self._on_death = on_death
        self._unsent = [framed(setup)]
        self._input: asyncio.StreamWriter | None = None
        self._task = asyncio.create_task(self._run())

    def send(self, orders: Orders) -> None:
        if self._input is None:
            self._unsent.append(framed(orders))
        elif not self._input.is_closing():
            self._input.write(framed(orders))

    async def _run(self) -> None:
        pipe = asyncio.subprocess.PIPE
        try:
            # In a session of its own, so that it outlives a Ctrl-C while the engine drains.
            process = await asyncio.create_subprocess_exec(
                *COMMAND, stdin=pipe, stdout=pipe, start_new_session=True
            )
        except OSError as error:
            log.warning("cannot start the grammar process: %s", error)
        else:
            log.info("grammars run in process %d", process.pid)
            try:
                await self._converse(process)
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.communicate()
            log.warning("the grammar process ended with status %s", process.returncode)
        self._on_death()

    async def _converse(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        self._input = process.stdin
        self._input.write(b"".join(self._unsent))
        self._unsent.clear()
        decoder = msgspec.msgpack.Decoder(Answer)
        with suppress(asyncio.IncompleteReadError):
            while True:
                size = int.from_bytes(await process.stdout.readexactly(HEADER_BYTES))
                self._on_answer(decoder.decode(await process.stdout.readexactly(size)))

    def close(self) -> None:
        self._task.cancel()

"""An engine's grammar worker, driven from the event loop."""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from bellpull.engine.grammar.protocol import GrammarSetup, MaskAnswer, MaskOrders
from bellpull.workers.parent import WorkerProcess, command_for

COMMAND = command_for("bellpull.engine.grammar.worker")

_decoder = msgspec.msgpack.Decoder(MaskAnswer)

log = logging.getLogger(__name__)


class GrammarProcess:
    """`on_death` is called once, from the event loop or `tick`, if the worker ends or hangs."""

    def __init__(
        self,
        setup: GrammarSetup,
        on_answer: Callable[[MaskAnswer], None],
        on_death: Callable[[], None],
    ) -> None:
        self._on_answer = on_answer
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._worker: WorkerProcess | None = None
        try:
            self._worker = WorkerProcess(COMMAND)
        except OSError as error:
            self._loop.call_soon(self._end, f"cannot start: {error}")
        else:
            log.info("grammars run in process %d", self._worker.popen.pid)
            self._loop.add_reader(self._worker.socket, self._read, self._worker)
            self.send(setup)

    def send(self, message: GrammarSetup | MaskOrders) -> None:
        if worker := self._worker:
            worker.send(msgspec.msgpack.encode(message))
            if worker.unsent:
                self._loop.add_writer(worker.socket, self._flush, worker)

    def _flush(self, worker: WorkerProcess) -> None:
        worker.flush()
        if not worker.unsent:
            self._loop.remove_writer(worker.socket)

    def _read(self, worker: WorkerProcess) -> None:
        if (answers := worker.receive()) is None:
            self._end("has ended")
        for answer in answers or ():
            self._on_answer(_decoder.decode(answer))

    def tick(self, is_awaited: bool) -> None:
        if self._worker and self._worker.tick(is_awaited):
            self._end("is hung")

    def _end(self, why: str) -> None:
        self.close()
        log.warning("the grammar process %s", why)
        self._on_death()

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            self._loop.remove_reader(worker.socket)
            self._loop.remove_writer(worker.socket)
            worker.close()

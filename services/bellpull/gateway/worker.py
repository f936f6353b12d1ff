"""Pools of worker processes that answer each request with one message."""

import contextlib
import logging
import queue
import select
from functools import partial

from bellpull.gateway.limits.offload import FairThreadPool
from bellpull.workers.parent import WorkerProcess, command_for
from bellpull_schemas.messages import TICK_S

MAX_WAITING = 256

log = logging.getLogger(__name__)


def _round_trip(worker: WorkerProcess, request: bytes) -> bytes | None:
    """None if the worker ends, and a TimeoutError if it hangs."""
    worker.send(request)
    poll = select.poll()
    while True:
        poll.register(worker.socket, select.POLLOUT if worker.unsent else select.POLLIN)
        if not poll.poll(TICK_S * 1000):
            if worker.tick(is_awaited=True):
                raise TimeoutError
        elif worker.unsent:
            worker.flush()
        elif (answers := worker.receive()) != []:
            return answers[0] if answers else None


class WorkerPool(FairThreadPool):
    """A process starts when it is first needed, and a second when two owners need one at once."""

    def __init__(self, module: str, purpose: str, max_waiting: int = MAX_WAITING) -> None:
        super().__init__(2, purpose, max_waiting)
        self._module = module
        self._new = partial(WorkerProcess, command_for(module))
        self._idle: queue.LifoQueue[WorkerProcess] = queue.LifoQueue()

    def _idle_or_new(self) -> WorkerProcess:
        with contextlib.suppress(queue.Empty):
            while (worker := self._idle.get_nowait()).popen.poll() is not None:
                worker.close()
            return worker
        return self._new()

    def ask(self, request: bytes) -> bytes | None:
        """Blocks, so call it inside `run`. None if the worker died, or hung and so did the next."""
        for take in (self._idle_or_new, self._new):
            worker = take()
            try:
                answer = _round_trip(worker, request)
            except TimeoutError:
                log.warning("%s is hung, and is replaced", self._module)
                worker.close()
                continue
            if answer is None:
                worker.close()
            else:
                self._idle.put(worker)
            return answer
        return None

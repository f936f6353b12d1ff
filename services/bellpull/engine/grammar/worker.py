"""The process that runs llguidance for one engine. It ends when its input does.

It is a process because llguidance holds the GIL while it builds its tokenizer, which takes seconds
for a large vocabulary, and because a grammar that crashes it must not take the model along.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from bellpull.engine.grammar.protocol import ALIVE, HEADER_BYTES, Answer, Job, Orders, Setup, framed
from bellpull_schemas.messages import TICK_S

# Threads start only when all others are busy, so that no grammar waits for a slow one.
MOST_THREADS = 64
COMPILED_GRAMMARS = 8
# More at once would take the cores from the stages.
COMPILES_PER_OWNER = 2
# A gateway passes no grammar that takes a quarter of this to compile.
STUCK_JOB_TICKS = round(8 / TICK_S)
LONGEST_ERROR = 500


class Worker:
    def __init__(self, setup: Setup) -> None:
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = _tokenizer(setup)
        except ValueError as error:
            self._tokenizer = f"llguidance cannot use this model's tokenizer: {error}"
        self._compile = lru_cache(COMPILED_GRAMMARS)(self._compile_anew)
        self._threads = ThreadPoolExecutor(MOST_THREADS)
        self._latest: dict[int, Future[LLMatcher | None]] = {}  # each matcher's last job
        self._writing = threading.Lock()
        self._compilers: dict[str, tuple[ThreadPoolExecutor, list[Future[LLMatcher | None]]]] = {}
        self._ticks = 0
        self._began: dict[int, int] = {}  # the tick at which each running job did, by matcher
        threading.Thread(target=self._show_life, daemon=True).start()

    def _show_life(self) -> None:
        """Silence makes the engine end this process, and find out whose grammar was stuck."""
        with suppress(ConnectionError):
            while True:
                if (
                    self._ticks - min(self._began.copy().values(), default=self._ticks)
                    < STUCK_JOB_TICKS
                ):
                    self._send(ALIVE)
                time.sleep(TICK_S)
                self._ticks += 1

    @contextmanager
    def _running(self, job: Job) -> Iterator[None]:
        self._began[job.matcher] = self._ticks
        try:
            yield
        finally:
            del self._began[job.matcher]

    def _send(self, answer: Answer) -> None:
        with self._writing:
            sys.stdout.buffer.write(framed(answer))
            sys.stdout.buffer.flush()

    def take(self, orders: Orders) -> None:
        for job in orders.jobs:
            if before := self._latest.get(job.matcher):
                self._latest[job.matcher] = self._threads.submit(self._run, job, before)
            else:
                self._latest[job.matcher] = self._start(job)
        for matcher in orders.finished:
            if latest := self._latest.pop(matcher, None):
                latest.cancel()

    def _start(self, job: Job) -> Future[LLMatcher | None]:
        """Each owner has threads of its own for first jobs, while it has any."""
        for owner, (threads, jobs) in list(self._compilers.items()):
            jobs[:] = [future for future in jobs if not future.done()]
            if not jobs and owner != job.owner:
                threads.shutdown(wait=False)
                del self._compilers[owner]
        if job.owner not in self._compilers:
            self._compilers[job.owner] = (ThreadPoolExecutor(COMPILES_PER_OWNER), [])
        threads, jobs = self._compilers[job.owner]
        jobs.append(threads.submit(self._run, job, None))
        return jobs[-1]

    def _compile_anew(self, grammar: str) -> LLMatcher:
        if isinstance(self._tokenizer, str):
            raise ValueError(self._tokenizer)
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    def _run(self, job: Job, before: Future[LLMatcher | None] | None) -> LLMatcher | None:
        matcher = None
        try:
            if before is None:
                with self._running(job):
                    matcher = self._compile(job.grammar).deep_copy()
            elif (matcher := before.result()) is None:
                return None
            with self._running(job):
                answer = Answer(job.matcher, _masks(matcher, job))
        except BaseException as error:  # a panic in Rust is no Exception
            answer, matcher = Answer(job.matcher, [], str(error)[:LONGEST_ERROR] or "unknown"), None
        self._send(answer)
        return matcher


def _tokenizer(setup: Setup) -> LLTokenizer:
    try:
        return LLTokenizer(setup.tokenizer, setup.vocabulary, setup.eos_tokens)
    except ValueError:
        # It may have more tokens than the model has logits. Nothing reads their bits of a mask.
        return LLTokenizer(setup.tokenizer, None, setup.eos_tokens)


def _masks(matcher: LLMatcher, job: Job) -> list[bytes]:
    matcher.consume_tokens(job.tokens)
    masks = [matcher.compute_bitmask()]
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    # On a copy, because not every grammar can be rolled back.
    ahead = matcher.deep_copy() if job.drafts else matcher
    for token in job.drafts:
        if not masks[-1][token // 8] >> token % 8 & 1 or not ahead.consume_token(token):
            break
        mask = ahead.compute_bitmask()
        if ahead.is_error():
            break
        masks.append(mask)
    return masks


def _read() -> bytes:
    with suppress(ConnectionError):
        size = int.from_bytes(sys.stdin.buffer.read(HEADER_BYTES))
        body = sys.stdin.buffer.read(size)
        if size and len(body) == size:
            return body
    os._exit(0)  # without waiting for the threads


def main() -> None:
    worker = Worker(msgspec.msgpack.decode(_read(), type=Setup))
    while True:
        worker.take(msgspec.msgpack.decode(_read(), type=Orders))


if __name__ == "__main__":
    main()

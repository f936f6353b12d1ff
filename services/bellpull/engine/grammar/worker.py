"""The process that runs llguidance for one engine.

It is a process because llguidance holds the GIL while it builds its tokenizer, which takes seconds
for a large vocabulary, and because a grammar that crashes it must not take the model along.
"""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from bellpull.engine.grammar.protocol import GrammarSetup, MaskAnswer, MaskOrder, MaskOrders
from bellpull.workers import child
from bellpull_schemas.messages import TICK_S

# Threads start only when all others are busy, so that no grammar waits for a slow one.
MOST_THREADS = 64
STACK_BYTES = 32 << 20  # more than in the gateway's checker, so that what it passes fits here
COMPILED_GRAMMARS = 8
# More compiles at once would take the cores from the stages.
COMPILES_PER_OWNER = 2
# A gateway passes no grammar that takes a quarter of this to compile.
STUCK_ORDER_TICKS = round(8 / TICK_S)
WATCHDOG_S = 3
LONGEST_START_S = 60  # of processor time
LONGEST_ERROR = 500


class MaskWorker:
    def __init__(self, setup: GrammarSetup) -> None:
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = _tokenizer(setup)
        except ValueError as error:
            self._tokenizer = f"llguidance cannot use this model's tokenizer: {error}"
        self._compile = lru_cache(COMPILED_GRAMMARS)(self._compile_anew)
        self._threads = ThreadPoolExecutor(MOST_THREADS)
        self._latest: dict[int, Future[LLMatcher | None]] = {}  # each matcher's last order
        self._compilers: dict[str, tuple[ThreadPoolExecutor, list[Future[LLMatcher | None]]]] = {}
        self._ticks = 0
        self._began: dict[int, int] = {}  # by matcher, the tick at which its running order began
        threading.Thread(target=self._watchdog, daemon=True).start()

    def _watchdog(self) -> None:
        """Puts off an alarm that ends the process, unless an order is stuck or keeps the GIL.

        The engine then starts another process, and finds out whose grammar was at fault.
        """
        while True:
            oldest = min(self._began.copy().values(), default=self._ticks)
            if self._ticks - oldest < STUCK_ORDER_TICKS:
                signal.alarm(WATCHDOG_S)
            time.sleep(TICK_S)
            self._ticks += 1

    @contextmanager
    def _running(self, order: MaskOrder) -> Iterator[None]:
        self._began[order.matcher] = self._ticks
        try:
            yield
        finally:
            del self._began[order.matcher]

    def take(self, orders: MaskOrders) -> None:
        for order in orders.new:
            if before := self._latest.get(order.matcher):
                self._latest[order.matcher] = self._threads.submit(self._run, order, before)
            else:
                self._latest[order.matcher] = self._start(order)
        for matcher in orders.finished:
            if latest := self._latest.pop(matcher, None):
                latest.cancel()

    def _start(self, order: MaskOrder) -> Future[LLMatcher | None]:
        """A first order compiles its grammar, on threads that serve only the order's owner."""
        for owner, (threads, futures) in list(self._compilers.items()):
            futures[:] = [future for future in futures if not future.done()]
            if not futures and owner != order.owner:
                threads.shutdown(wait=False)
                del self._compilers[owner]
        if order.owner not in self._compilers:
            self._compilers[order.owner] = (ThreadPoolExecutor(COMPILES_PER_OWNER), [])
        threads, futures = self._compilers[order.owner]
        futures.append(threads.submit(self._run, order, None))
        return futures[-1]

    def _compile_anew(self, grammar: str) -> LLMatcher:
        if isinstance(self._tokenizer, str):
            raise ValueError(self._tokenizer)
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    def _run(self, order: MaskOrder, before: Future[LLMatcher | None] | None) -> LLMatcher | None:
        matcher = None
        try:
            if before is None:
                with self._running(order):
                    matcher = self._compile(order.grammar).deep_copy()
            elif (matcher := before.result()) is None:
                return None
            with self._running(order):
                answer = MaskAnswer(order.matcher, _masks(matcher, order))
        except BaseException as error:  # a panic in Rust is no Exception
            message = str(error)[:LONGEST_ERROR] or "unknown"
            answer, matcher = MaskAnswer(order.matcher, [], message), None
        child.answer(msgspec.msgpack.encode(answer))
        return matcher


def _tokenizer(setup: GrammarSetup) -> LLTokenizer:
    try:
        return LLTokenizer(setup.tokenizer, setup.vocabulary, setup.eos_tokens)
    except ValueError:
        # A tokenizer may have more tokens than the model has logits. Their mask bits go unread.
        return LLTokenizer(setup.tokenizer, None, setup.eos_tokens)


def _masks(matcher: LLMatcher, order: MaskOrder) -> list[bytes]:
    matcher.consume_tokens(order.tokens)
    masks = [matcher.compute_bitmask()]
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    # On a copy, because not every grammar can be rolled back.
    ahead = matcher.deep_copy() if order.drafts else matcher
    for token in order.drafts:
        if not masks[-1][token // 8] >> token % 8 & 1 or not ahead.consume_token(token):
            break
        mask = ahead.compute_bitmask()
        if ahead.is_error():
            break
        masks.append(mask)
    return masks


def main() -> None:
    threading.stack_size(STACK_BYTES)
    requests = child.requests()
    signal.setitimer(signal.ITIMER_PROF, LONGEST_START_S)  # whose signal ends the process
    worker = MaskWorker(msgspec.msgpack.decode(next(requests), type=GrammarSetup))
    signal.setitimer(signal.ITIMER_PROF, 0)
    for request in requests:
        worker.take(msgspec.msgpack.decode(request, type=MaskOrders))


if __name__ == "__main__":
    main()

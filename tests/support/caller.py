"""Asks the allocator and engines for tokens, as a gateway would but with no text and no HTTP."""

import asyncio
import contextlib
from dataclasses import dataclass, field, replace

from msgspec import structs

from bellpull.allocator.policy import SlotPolicy
from bellpull.allocator.service import Allocator
from bellpull.bus.base import Ticker
from bellpull.bus.memory import MemoryBus
from bellpull.engine.loading.loader import load
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.scheduler.speculation.draft_model import LoadedDraft
from bellpull.engine.service import Engine
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from bellpull_schemas.losses import Account
from bellpull_schemas.pages import short_chain
from bellpull_schemas.sampling import Sampling
from tests.support.simulation import Node, shared_card, shared_tracing, warmed_up


@dataclass(eq=False)
class Answer:
    submit: m.Submit
    choice: int
    tokens: list
    record: m.Record | None = None
    account: Account | None = None
    logprobs: list = field(default_factory=list)
    engines: list = field(default_factory=list)  # one for each attempt that was placed
    yields: int = 0
    attempt: int = -1
    is_placed: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def __await__(self):
        yield from self.done.wait().__await__()
        return self


class Caller:
    def __init__(self, bus, model, token_ids):
        self._bus, self._model = bus, (model, token_ids)
        self._live, self._attempts = {}, 0
        bus.subscribe(subjects.gateway("caller"), self._receive)
        self._ticker = Ticker(self._beat)

    @classmethod
    def within(cls, world):
        caller = cls(Node(world.network), "toy", shared_card().token_ids)
        caller.world = world
        return caller

    def ask(self, prompt, tokens, **options):
        return self.ask_for(1, prompt, tokens, **options)[0]

    def ask_for(
        self, n, prompt, tokens, generated=(), tenant="", spare=False, images=(), **sampling
    ):
        submit = m.Submit(
            *("caller", f"r{self._attempts}", *self._model, tenant, prompt),
            *(short_chain(tenant, prompt, images), tokens, Sampling(**sampling), []),
            spare=spare,
            images=list(images),
            owner=tenant,
        )
        answers = [Answer(submit, choice, list(generated)) for choice in range(n)]
        self._submit(answers)
        return answers

    def cancel(self, answer):
        del self._live[answer.attempt]
        self._bus.publish(subjects.FROM_GATEWAYS, m.Cancel("caller", [answer.attempt]))

    def _submit(self, answers):
        attempts = []
        for a in answers:
            a.attempt, a.is_placed, self._attempts = self._attempts, False, self._attempts + 1
            self._live[a.attempt] = a
            position = len(a.submit.prompt) + len(a.tokens)
            attempts.append(m.Attempt(a.attempt, a.choice, a.tokens, position))
        resumed = any(a.tokens or a.engines for a in answers)
        submit = structs.replace(answers[0].submit, attempts=attempts, resumed=resumed)
        self._bus.publish(subjects.ALLOCATOR, submit)

    def _receive(self, message, headers):
        if isinstance(message, m.TileRequest):  # a test's tiles are their own digests
            pixels = m.TilePixels(message.digest, message.digest)
            self._bus.publish(subjects.engine(message.engine), pixels)
        for attempt in message.attempts if isinstance(message, m.Rejected) else ():
            self._live.pop(attempt).done.set()
        for update in message.updates if isinstance(message, m.Frame) else ():
            if answer := self._live.get(update.attempt):
                self._take(answer, update, message.engine)

    def _take(self, answer, update, engine):
        assert update.position == len(answer.submit.prompt) + len(answer.tokens)
        answer.engines += [] if answer.is_placed else [engine]
        answer.is_placed = True
        answer.tokens += update.tokens
        answer.account = update.account or answer.account
        answer.logprobs += update.logprobs
        if update.record:
            del self._live[update.attempt]
            answer.yields += update.record.finish == "yielded"
            if update.record.finish in ("cancelled", "yielded"):
                self._submit([answer])
            else:
                answer.record = update.record
                answer.done.set()

    def _beat(self):
        beat = m.Heartbeat("caller")
        self._bus.publish(subjects.FROM_GATEWAYS, beat)


@contextlib.asynccontextmanager
async def serving(folder, drafts=0, draft_folder=None, kv_tokens=4096, wrap=None, **settings):
    """A real model in this process. Its costs are made up, so that it always finds drafts cheap."""

    def loaded(path, **more):
        settings = EngineSettings(str(path), kv_tokens=kv_tokens, threads=1, **more)
        return load(settings, lambda share: None)

    served, draft = loaded(folder, draft_max=drafts, **settings), None
    if wrap:
        served.executor = wrap(served.executor)
    if draft_folder:
        small = loaded(draft_folder)
        draft = LoadedDraft(small.executor, warmed_up(1, (0.001, 0.00002)), small.card.vocabulary)
    warm_up = warmed_up(served.config.stages, (0.1, 0.002))
    bus = MemoryBus()
    allocator = Allocator(bus, shared_tracing(), SlotPolicy.SPREAD, 256)
    engine = Engine(bus, shared_tracing())
    engine.serve(
        replace(served, warm_up=warm_up, speculation=replace(served.speculation, draft=draft))
    )
    caller = Caller(bus, served.name, served.card.token_ids)
    caller.scheduler = engine.instance.scheduler
    try:
        async with asyncio.timeout(300):
            yield caller
    finally:
        engine.close()
        allocator.close()

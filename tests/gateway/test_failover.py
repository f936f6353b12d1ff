"""A gateway against a scripted engine, for orders of events that a real one seldom produces."""

import asyncio

import pytest

from bellpull.bus.memory import MemoryBus
from bellpull.gateway.output.processor import OutputProcessor
from bellpull.gateway.service import Gateway
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas import messages as m
from bellpull_schemas import subjects
from tests.support.simulation import Request, shared_card, shared_tracing, simulated

PROMPT = [5, 6, 7]


class ScriptedEngine:
    async def start(self):
        self.bus, self.heard, card = MemoryBus(), [], shared_card()
        self.ended = set()
        self.gateway = Gateway(self.bus, shared_tracing(), GatewaySettings(), "gateway")
        for subject in (subjects.ALLOCATOR, subjects.FROM_GATEWAYS):
            self.bus.subscribe(subject, lambda message, _: self.heard.append(message))
        await self.send(card)
        await self.send(
            m.EngineStatus("e", "toy", card.digest, card.token_ids, "w-a", 99, 99, 2, 1, 1)
        )
        return self

    async def send(self, message):
        self.bus.publish(subjects.gateway("gateway"), message)
        await asyncio.sleep(0.01)

    async def frame(self, *updates):
        self.ended |= {update.attempt for update in updates if update.record}
        await self.send(m.Frame("e", "w-a", 0.0, list(updates)))

    def attempts_alive(self):
        sent = {a.id for s in self.heard if isinstance(s, m.Submit) for a in s.attempts}
        cancelled = {a for s in self.heard if isinstance(s, m.Cancel) for a in s.attempts}
        return sent - cancelled - self.ended

    @property
    def sequences(self):
        return self.gateway.metrics.registry.get_sample_value("bellpull_sequences")


@pytest.mark.parametrize("finish", ["yielded", "cancelled"])
@simulated
async def test_a_stop_string_in_an_attempts_last_update_ends_the_sequence_at_once(finish):
    engine = await ScriptedEngine().start()
    request = Request(engine.gateway, "r", PROMPT, 20, stop=" w12")
    await engine.frame(m.Update(0, len(PROMPT), [11, 12, 13], record=m.Record(finish)))
    assert (request.texts, request.ends, request.state.totals().tokens) == ([" w11"], [1], 2)
    assert (engine.sequences, engine.attempts_alive()) == (0, set())


@pytest.mark.parametrize(("code", "status"), [("grammar_failed", 400), ("window_failed", 500)])
@simulated
async def test_a_failures_code_gives_the_status_and_takes_the_other_choices_down(code, status):
    engine = await ScriptedEngine().start()
    request = Request(engine.gateway, "r", PROMPT, 20, n=2)
    failed = m.Record("error", error=m.Failure(code, "the grammar failed, or perhaps not"))
    await engine.frame(
        m.Update(0, len(PROMPT), [11], record=failed),
        m.Update(1, len(PROMPT), [12], record=m.Record("yielded")),
    )
    assert (request.error.status, request.texts) == (status, [" w11", ""])
    assert (engine.sequences, engine.attempts_alive()) == (0, set())


@pytest.mark.parametrize("step", ["add", "finish"])
async def test_a_fault_in_making_text_fails_that_request_and_no_other(step, monkeypatch):
    sound = getattr(OutputProcessor, step)

    def faulty(output, *arguments):
        if output.delta.index == 1:
            raise OverflowError
        sound(output, *arguments)

    monkeypatch.setattr(OutputProcessor, step, faulty)
    engine = await ScriptedEngine().start()
    while not engine.gateway.catalog.served():
        await asyncio.sleep(0.01)
    hit = Request(engine.gateway, "hit", PROMPT, 1, n=2)
    other = Request(engine.gateway, "other", PROMPT, 1)
    await engine.frame(*(m.Update(n, 3, [11], record=m.Record("length")) for n in (1, 2)))
    engine.gateway.close()
    assert (hit.error and hit.error.status, other.texts, other.ends) == (500, [" w11"], [1])
    assert (engine.sequences, engine.attempts_alive()) == (0, set())

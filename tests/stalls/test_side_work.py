"""Work that is done beside the windows: drafts, images and masks. Also replies that are spare."""

import asyncio
import logging
import os
import re
import signal

import pytest
from llguidance import LLMatcher
from msgspec import structs

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler.speculation.speculator import Speculation
from bellpull_schemas.cards import Vision
from bellpull_schemas.messages import Tile
from tests.support.caller import Caller, serving
from tests.support.simulation import World, shared_card, simulate, toy_draft
from tests.support.toy import encode, encoder, words


async def stack(**engine):
    world = World()
    node = world.engine(SchedulerConfig(4), **engine)
    world.allocator()
    gateway = world.gateway().service
    await world.ready()
    return Caller.within(world), gateway, node


def lost_s(answer):
    """In stalls, by cause."""
    losses = (loss for stall in answer.account.stalls for loss in stall.losses)
    return {loss.cause: loss.lost_ms / 1e3 for loss in losses}


def test_drafting_is_no_stall_and_only_kept_tokens_are_counted():
    async def main():
        caller, gateway, _ = await stack(speculation=Speculation(8, toy_draft()))
        answer = await caller.ask(words(10), 500, ignore_eos=True)
        record = answer.record
        assert record.accepted > 300
        assert lost_s(answer) == {}
        [report] = await gateway.reports.gather(gateway.fleet.engines)
        counts = {name: n for family in report.metrics for name, _, n in family.samples}
        expected = {
            "prompt": 10,
            "generated": 500,
            "drafted": record.drafted,
            "accepted": record.accepted,
        }
        assert {name: counts[f"bellpull_{name}_tokens_total"] for name in expected} == expected

    simulate(main())


def test_only_waiting_for_anothers_image_is_a_stall():
    async def slowly(function, *arguments):
        await asyncio.sleep(2)
        return function(*arguments)

    async def main():
        card = structs.replace(shared_card(), vision=Vision("square", 1, 4, "w50", "w50"))
        caller, _, _ = await stack(card=card, encoder=encoder(lambda pixels, *_: encode(pixels, 4)))
        loop = asyncio.get_running_loop()
        loop.run_in_executor = lambda _, *call: loop.create_task(slowly(*call))
        asked = [
            caller.ask([7, *[50] * 4, 7], 5, images=[Tile(1, bytes([n] * 3), 2, 2)]) for n in (1, 2)
        ]
        first, second = await asyncio.gather(*asked)
        assert lost_s(first) == {}
        assert lost_s(second)["another_image"] == pytest.approx(2, abs=0.1)

    simulate(main())


def test_nobody_waits_for_a_spare():
    async def main():
        caller, _, node = await stack()
        node.stages.delays["handoff", 0] = 0.02
        awaited, spare = await asyncio.gather(
            *(caller.ask(words(1), 50, ignore_eos=True, spare=s) for s in (False, True))
        )
        assert (list(lost_s(awaited)), spare.account) == (["handoff_wait"], None)

    simulate(main())


async def test_a_frozen_grammar_process_is_named_while_it_lasts(tiny, caplog):
    caplog.set_level(logging.INFO, "bellpull")
    grammar = LLMatcher.grammar_from_regex("[a-z]{5}")
    async with serving(tiny) as caller:
        await caller.ask([10, 11], 9, grammar=grammar)
        pid = int(re.findall(r"grammars run in process (\d+)", caplog.text)[-1])
        os.kill(pid, signal.SIGSTOP)
        try:
            held = caller.ask([10, 11], 9, grammar=grammar)
            while not (held.account and held.account.stalls):
                await asyncio.sleep(0.02)
            (stall,) = held.account.stalls
        finally:
            os.kill(pid, signal.SIGCONT)
        assert (stall.losses[0].cause, stall.is_ongoing) == ("grammar", True)

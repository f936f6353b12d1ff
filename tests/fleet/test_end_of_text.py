"""A reply ends at its end-of-text token, even if its record waits for a row planned ahead."""

import asyncio
from unittest.mock import patch

import pytest

from bellpull.engine.scheduler import scheduler as scheduling
from tests.support.simulation import fleet, simulated, toy_experts
from tests.support.toy import EOS, solo, words

PROMPT, LIMIT = words(5), 1000


@pytest.mark.parametrize("fault", ["none", "slow window", "kill", "hang", "close"])
@simulated
async def test_a_fault_between_the_last_token_and_its_record(fault):
    world, (node,) = await fleet({"experts": toy_experts(), "costs": (0.05, 0)})
    tokens, scheduler = solo(PROMPT, LIMIT, eos=True), node.service.instance.scheduler
    assert tokens[-1] == EOS
    with patch.object(scheduling, "LEAST_GAP_SHARE", 1e-9):
        request = world.request(PROMPT, LIMIT, eos=True)
        while not scheduler.ended:
            if fault == "slow window" and any(
                len(s.tokens) == len(PROMPT + tokens) - 2 for s in scheduler.sequences
            ):
                node.stages.delays["work", 0] = 3.0
            await asyncio.sleep(0.01)
    world.engine()
    await asyncio.sleep(0.02)
    assert scheduler.ended
    faults = {"kill": node.kill, "hang": node.stages.hang, "close": node.service.close}
    if fault in faults:
        faults[fault]()
    (await request).check()
    assert (request.error, request.state.totals().tokens) == (None, len(tokens))
    assert world.metric("recoveries_total") == (fault == "kill")

"""Where requests go, and in what order, with real services on a simulated clock."""

import asyncio
import gc
import weakref

import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.gateway.errors import ApiError
from bellpull_schemas import messages, subjects
from tests.support.simulation import fleet, running, simulate
from tests.support.toy import words


@pytest.mark.parametrize(("length", "herds"), [(400, False), (600, True)])
def test_only_a_long_prefix_draws_requests_to_a_busier_engine(length, herds):
    async def main():
        world, nodes = await fleet({}, {})
        await world.request(words(length), 1)
        for n in range(4):
            world.request(words(length) + words(5, n + 1), 100)
        await asyncio.sleep(0.1)
        assert sorted(len(running(node)) for node in nodes) == ([0, 4] if herds else [2, 2])

    simulate(main())


@pytest.mark.parametrize(("others_tokens", "waits"), [(50, True), (2000, False)])
def test_a_conversation_waits_for_its_full_engine_only_while_that_pays(others_tokens, waits):
    async def main():
        world, _ = await fleet({"config": SchedulerConfig(1)}, {"config": SchedulerConfig(1)})
        await world.request(words(3000), 5)  # 3 s to read again
        world.request(words(3000) + words(3, 1), others_tokens)  # 0.55 s, or 22 s
        await asyncio.sleep(0.3)
        turn = await world.request(words(3000) + words(3, 2), 5)
        turn.check()
        assert turn.state.totals().cached_tokens == (2992 if waits else 0)
        assert turn.times[-1] - turn.began < (1 if waits else 6.5)

    simulate(main())


def test_a_restarted_allocator_learns_the_prefixes_again():
    async def main():
        world, _ = await fleet({}, {})
        world.request(words(5, 9), 20)
        await world.request(words(1000), 1)  # so the second engine holds it
        world.network.nodes[2].kill()
        world.allocator()
        await asyncio.sleep(1)
        assert (await world.request(words(1001), 1)).state.totals().cached_tokens == 992

    simulate(main())


def test_requests_are_routed_by_model():
    async def main():
        world, nodes = await fleet({"model": "a"}, {"model": "b"})
        requests = [world.request(words(5), 50, model=name) for name in ("b", "a", "b", None, "c")]
        await asyncio.sleep(0.1)
        assert [len(running(node)) for node in nodes] == [1, 2]
        assert [r.error.status for r in requests[3:]] == [400, 404]

    simulate(main())


def test_keys_take_turns_and_one_keys_flood_refuses_no_other():
    async def main():
        world, _ = await fleet({"config": SchedulerConfig(1)}, max_queue=10)
        flood = [world.request(words(5), 20, tenant="a") for _ in range(15)]
        polite = [world.request(words(5), 20, tenant="b") for _ in range(3)]
        await asyncio.gather(*flood, *polite)
        assert [r.error.status for r in flood + polite if r.error] == [429] * 4
        served = sorted((r for r in flood + polite if not r.error), key=lambda r: r.times[-1])
        assert [r in polite for r in served[:7]] == [False, False, True, False, True, False, True]

    simulate(main())


@pytest.mark.parametrize(("others", "reported"), [("ba", ["w-a"]), ("b", ["w-a", "w-b"])])
def test_failover_prefers_the_same_fingerprint_and_reports_a_change(others, reported):
    async def main():
        world, (first,) = await fleet({})
        request = world.request(words(5), 200)
        await asyncio.sleep(0.1)
        for fingerprint in others:
            world.engine(fingerprint=f"w-{fingerprint}")
        await asyncio.sleep(0.6)
        first.kill()
        (await request).check()
        assert (request.error, request.state.fingerprints) == (None, reported)
        assert max(b - a for a, b in zip(request.times, request.times[1:], strict=False)) < 2

    simulate(main())


def test_with_no_engine_left_requests_wait_to_the_deadline():
    async def main():
        world, (only,) = await fleet({})
        only.kill()
        await asyncio.sleep(3)
        saved = world.request(words(5), 5)
        await asyncio.sleep(4)
        second = world.engine()
        assert (await saved).error is None
        second.kill()
        await asyncio.sleep(3)
        began = asyncio.get_running_loop().time()
        error = (await world.request(words(5), 5)).error
        assert isinstance(error, ApiError)
        assert (error.status, "no engine for 'toy'" in error.message) == (503, True)
        assert 5 <= asyncio.get_running_loop().time() - began < 7

    simulate(main())


def test_a_long_queue_is_no_reason_to_give_up():
    async def main():
        world, _ = await fleet({"config": SchedulerConfig(1)})
        requests = await asyncio.gather(*(world.request(words(5), 200) for _ in range(8)))
        assert [request.error for request in requests] == [None] * 8
        assert requests[-1].times[0] - requests[-1].began > 10

    simulate(main())


@pytest.mark.parametrize("change", [{"prompt": [5000]}, {"prompt": []}, {"prompt": [1] * 9000}])
def test_a_placement_that_makes_no_sense_harms_nobody_else(change):
    async def main():
        world, (node,) = await fleet({})
        request = world.request(words(5), 50)
        await asyncio.sleep(0.1)
        fields = {"gateway": "g", "request": "r", "model": "toy", "token_ids": "", "tenant": ""}
        fields |= {"page_hashes": [], "max_tokens": 5, "sampling": messages.Sampling(), **change}
        submit = messages.Submit(**fields, attempts=[messages.Attempt(0, 0, [], 1)])
        node.publish(
            subjects.engine(node.service.id), messages.Placement(submit, [messages.Booking(3, 0)])
        )
        await asyncio.sleep(0.1)
        assert running(node) == [request.name]
        (await request).check()

    simulate(main())


def test_a_request_that_kills_its_engines_is_given_up():
    async def main():
        world, nodes = await fleet(*[{}] * 8)
        request = world.request(words(4000), 5)
        while not request.task.done():
            await asyncio.sleep(0.1)
            for node in [node for node in nodes if node.is_up and running(node)]:
                node.kill()
        assert (request.error.status, sum(node.is_up for node in nodes)) == (503, 3)

    simulate(main())


def test_the_queue_keeps_its_order_through_a_restart_of_the_allocator():
    async def main():
        world, _ = await fleet({"config": SchedulerConfig(1)})
        requests = [world.request(words(5), 300 if n == 0 else 5) for n in range(5)]
        await asyncio.sleep(0.3)
        world.network.nodes[1].kill()
        world.allocator()
        await asyncio.gather(*requests)
        assert sorted(requests, key=lambda request: request.times[0]) == requests

    simulate(main())


def test_log_probabilities_that_nobody_takes_are_bounded(monkeypatch):
    async def main():
        world, (node,) = await fleet({})
        request = world.request(words(5), 1000, scored=True)
        request.task.cancel()
        await asyncio.sleep(3)
        assert (request.state.error.status, running(node)) == (400, [])

    monkeypatch.setattr("bellpull.gateway.request.MAX_HELD_LOGPROBS", 100)
    simulate(main())


def test_an_engine_whose_window_fails_stops_and_its_streams_move_on():
    async def main():
        world, (broken,) = await fleet({})
        request = world.request(words(5), 200)
        await asyncio.sleep(0.1)
        world.engine()
        broken.stages.submit = lambda plan: 1 / 0
        (await request).check()
        outcome.append((request.error, broken.service.failure.result()))

    outcome = []
    with pytest.raises(AssertionError, match="stops"):  # it is logged as an error
        simulate(main())
    assert outcome == [(None, "division by zero")]


def test_a_closed_reply_is_freed_without_the_collector():
    async def main():
        world, _ = await fleet({})
        finished, left = world.request(words(5), 5), world.request(words(5), 500)
        await finished
        left.leave()
        await left
        replies = [weakref.ref(request.state) for request in (finished, left)]
        for request in (finished, left):
            request.gateway.requests.close(request.state)
            request.state = request.error = None
        assert [reply() for reply in replies] == [None, None]

    gc.disable()
    try:
        simulate(main())
    finally:
        gc.enable()

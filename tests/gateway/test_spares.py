"""Spare replies, on simulated time. The toy model tells what each must say."""

import asyncio

import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.gateway.limits.context import Client, RequestContext
from bellpull.gateway.prompt.tokens import make_request
from bellpull.gateway.request import Origin
from bellpull.gateway.service import Gateway
from bellpull.gateway.settings import GatewaySettings
from bellpull.gateway.spares import KEPT_S, MAX_PROMPTS
from bellpull.telemetry import tracing
from bellpull_schemas.sampling import Sampling
from testing.api import H, user
from tests.support.simulation import Node, World, shared_tracing, simulate, stalled
from tests.support.stack import stack, until
from tests.support.toy import solo, words

PROMPT, TOKENS = words(40), 100


def said(seed, choice, prompt=PROMPT):
    return "".join(f" w{token}" for token in solo(prompt, TOKENS, seed, choice))


class Desk:
    """A gateway with two spares, and a client that has a new random seed each time."""

    async def open(self, slots=4):
        world = World()
        world.engine(SchedulerConfig(slots))
        world.allocator()
        node = Node(world.network)
        settings = GatewaySettings(spare_replies=2)
        node.service = self.gateway = Gateway(node, shared_tracing(), settings)
        self.seed = 0
        await world.ready()
        return self

    def start(self, tenant="", prompt=PROMPT, is_seeded=False, **sampling):
        self.seed += 1
        sampling = Sampling(seed=self.seed, **sampling)
        model = self.gateway.catalog.find(None)
        generation = make_request(
            model, tenant, [prompt], sampling, max_tokens=TOKENS, is_seeded=is_seeded
        )
        now = asyncio.get_running_loop().time()
        origin = Origin(
            f"request-{self.seed}", Client(tenant, tenant), tracing.context_from({}), now
        )
        self.gateway.tracker.begin(RequestContext(origin.client, id=origin.id), "POST /simulated")
        return self.gateway.spares.start(generation, origin)

    async def ask(self, **more):
        """The text, and how long it took."""
        now = asyncio.get_running_loop().time
        began, reply = now(), self.start(**more)
        await reply.finished()
        assert reply.origin.id == f"request-{self.seed}"
        (delta,) = await reply.deltas()
        return delta.text, now() - began

    @property
    def sequences(self):
        return self.gateway.metrics.registry.get_sample_value("bellpull_sequences")


def begins(text, expected):
    """The toy's end-of-text token may cut a reply short."""
    return bool(text) and expected.startswith(text)


def test_asking_again_gets_the_next_spare_at_once_and_the_stock_is_filled_up():
    async def main():
        desk = await Desk().open()
        for choice in range(5):
            text, seconds = await desk.ask()
            assert begins(text, said(1, choice))
            assert (seconds == 0) == (choice > 0)
            await asyncio.sleep(10)

    simulate(main())


def test_a_spare_that_is_not_finished_goes_on_as_a_real_reply():
    async def main():
        desk = await Desk().open()
        desk.start()
        await asyncio.sleep(0.1)
        text, seconds = await desk.ask()
        assert (begins(text, said(1, 1)), seconds > 0) == (True, True)

    simulate(main())


def test_spares_never_keep_a_real_request_waiting_and_cause_no_stalls():
    async def main():
        desk = await Desk().open(slots=2)
        desk.start()
        await asyncio.sleep(0.1)
        other = desk.start(prompt=words(9, 1), is_seeded=True)
        await asyncio.sleep(0.1)
        assert other.totals().tokens > 0
        await asyncio.sleep(20)
        assert begins((await desk.ask())[0], said(1, 1))
        assert not stalled(desk.gateway)
        assert desk.gateway.metrics.registry.get_sample_value("bellpull_recoveries_total") == 0

    simulate(main())


@pytest.mark.parametrize("change", [{"tenant": "other"}, {"is_seeded": True}, {"top_p": 0.5}])
def test_only_the_same_unseeded_request_from_the_same_key_gets_one(change):
    async def main():
        desk = await Desk().open()
        await desk.ask()
        await asyncio.sleep(10)
        assert begins((await desk.ask(**change))[0], said(2, 0))

    simulate(main())


def test_spares_are_no_way_round_a_full_queue():
    async def main():
        desk = await Desk().open()
        replies = [desk.start() for _ in range(300)]
        await asyncio.sleep(0.5)
        assert any(reply.error and reply.error.status == 429 for reply in replies)

    simulate(main())


def test_spares_are_bounded_in_number_and_in_age():
    async def main():
        desk = await Desk().open()
        desk.start(temperature=0)
        assert desk.sequences == 1
        for number in range(MAX_PROMPTS + 5):
            desk.gateway.requests.close(desk.start(prompt=words(20, number)))
        assert desk.sequences == 1 + 2 * MAX_PROMPTS
        await desk.ask()
        await asyncio.sleep(KEPT_S + 1)
        assert begins((await desk.ask())[0], said(desk.seed, 0))
        desk.gateway.begin_drain()
        assert desk.sequences == 0

    simulate(main())


async def test_a_spare_arrives_over_http_as_any_reply_does(tiny):
    async with stack(tiny, spare_replies=1) as client:
        asked = {
            "messages": user("a"),
            "max_tokens": 20,
            "temperature": 5,
            "logit_bias": [[1, False]],
        }
        first = await client.ask(H, **asked)
        await until(
            lambda: not client.gateway.metrics.registry.get_sample_value("bellpull_sequences")
        )
        asked["max_tokens"] = "20"  # the same request, in other bytes
        second = await client.post(H, json=asked)
        assert client.gateway.metrics.registry.get_sample_value("bellpull_queue_seconds_count") == 1
    assert first["id"] != second.json()["id"] == second.headers["x-request-id"]
    assert first["choices"] != second.json()["choices"]

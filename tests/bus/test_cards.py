"""A large card reaches a gateway over a slow or lossy link. The clock is simulated."""

import asyncio

import pytest
from msgspec import structs

from bellpull.gateway.fleet import SILENCE_TICKS
from bellpull_schemas import subjects
from bellpull_schemas.messages import TICK_S
from tests.support.simulation import World, shared_card, simulated


def card_of(size):
    card = shared_card()
    return structs.replace(card, tokenizer=card.tokenizer + " " * size)


def throttle(node, bits_per_s):
    """Messages reach the node one after the other. Returns how long each heartbeat waited."""
    loop, arrive, waits, free = asyncio.get_running_loop(), node.arrive, [], 0.0

    def queue(subject, data, headers):
        nonlocal free
        free = max(free, loop.time()) + 8 * len(data) / bits_per_s
        if subject == subjects.STATUS:
            waits.append(free - loop.time())
        loop.call_at(free, arrive, subject, data, headers)

    node.arrive = queue
    return waits


def card_bytes(world):
    return sum(size for _, subject, size in world.network.log if size > 10_000)


@pytest.mark.parametrize(("size", "bits_per_s"), [(32_000_000, 50e6), (4_000_000, 5e6)])
@simulated
async def test_a_gateway_is_ready_in_the_time_that_the_link_needs(size, bits_per_s):
    world, now = World(), asyncio.get_running_loop().time
    world.network.hop_s = 0.01
    world.engine(card=card_of(size))
    world.allocator()
    start, waits = now(), throttle(world.gateway(), bits_per_s)
    await world.ready()
    assert now() - start < 8 * size / bits_per_s + 1
    assert card_bytes(world) < 1.01 * size
    assert max(waits) < (SILENCE_TICKS - 1) * TICK_S


@simulated
async def test_only_the_lost_pieces_are_sent_again_and_another_engine_may_send_them():
    world, size = World(), 4_000_000
    first, _ = (world.engine(card=card_of(size)) for _ in range(2))
    world.allocator()
    world.network.drop = world.network.reorder = 0.05
    throttle(world.gateway(), 10e6)
    while card_bytes(world) < size / 4:
        await asyncio.sleep(0.05)
    assert card_bytes(world) < size / 2
    first.kill()
    await world.ready()
    assert card_bytes(world) < 1.3 * size
    world.network.drop = world.network.reorder = 0
    (await world.request([1, 2, 3], 5)).check()

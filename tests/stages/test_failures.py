"""Remote stages that come, go, hang and are cut off, on the simulated clock."""

import asyncio

import pytest

from bellpull_schemas import codec
from bellpull_schemas.stages import Handoff
from tests.support.simulation import World, simulated
from tests.support.toy import words
from tests.support.toy_stages import add_split_engine, add_stage, split_fleet
from tests.support.toy_store import ToyStore


async def streaming(world, tokens=200):
    request = world.request(words(100), tokens)
    while len(request.times) < 10:
        await asyncio.sleep(0.05)
    return request


async def assert_whole(request):
    await request
    request.check()
    assert request.error is None


def holders(engine):
    return [post.offer.stage for post in engine.executor.roster.posts if post.is_filled]


@pytest.mark.parametrize("devices", ["cpu,remote", "remote,cpu", "remote", "remote,cpu,remote"])
@simulated
async def test_a_spare_takes_the_layers_of_a_killed_stage(devices):
    world, engine, (lost, *others) = await split_fleet(devices, spares=1)
    request = await streaming(world)
    lost.kill()
    await assert_whole(request)
    assert sorted(holders(engine)) == sorted(node.service.id for node in others)
    assert [node.device.loads for node in others] == [1] * len(others)
    assert request.longest_gap_s < 4
    assert max(request.lost_s(), key=request.lost_s().get) == ("stage_lost", None)
    assert request.summary().losses[0].service == lost.service.id


@simulated
async def test_a_stage_that_was_cut_off_comes_back_without_loading_again():
    world, _, (stage,) = await split_fleet()
    request = await streaming(world)
    stage.is_up = False
    await asyncio.sleep(10)
    assert "waits for a stage to take layers 1 to 1" in world.first_gateway.problem()
    stage.is_up = True
    await assert_whole(request)
    assert stage.device.loads == 1


@simulated
async def test_a_stage_that_hangs_but_answers_is_replaced_and_not_taken_again():
    world, engine, (hung, spare) = await split_fleet(spares=1)
    request = await streaming(world)
    hung.stages.hang()
    await assert_whole(request)
    spare.kill()
    await asyncio.sleep(30)
    assert holders(engine) == []
    await asyncio.sleep(30)
    assert "no progress" in hung.service.failure.result()


@simulated
async def test_without_a_spare_another_engine_takes_the_streams():
    world, engine, (stage,) = await split_fleet()
    request = await streaming(world)
    other = world.engine()
    stage.kill()
    await assert_whole(request)
    assert engine.service.is_halted
    assert other.service.instance.scheduler.rows > 100


@pytest.mark.parametrize("hop", [1, 2])
@simulated
async def test_one_lost_hand_off_costs_a_pause(hop):
    world, engine, _ = await split_fleet()
    request, send, lost = await streaming(world), world.network.send, []

    def lose_one(sender, subject, data, headers):
        if not lost and isinstance(message := codec.decode(data), Handoff) and message.hop == hop:
            lost.append(message)
        else:
            send(sender, subject, data, headers)

    world.network.send = lose_one
    await assert_whole(request)
    assert engine.executor.roster.epoch == 2


@simulated
async def test_a_slow_window_is_no_loss():
    world, engine, (stage,) = await split_fleet()
    stage.stages.delays["work", 0] = 20.0
    await assert_whole(world.request(words(10), 3))
    assert engine.executor.roster.epoch == 1


@simulated
async def test_a_draining_stage_finishes_the_replies_unless_a_spare_can():
    world, engine, (stage,) = await split_fleet()
    request = await streaming(world)
    await stage.service.drain(60)
    assert request.task.done()
    assert request.longest_gap_s < 0.1
    stage.kill()

    second, third = add_stage(world), add_stage(world)
    request = await streaming(world)
    await second.service.drain(60)
    assert not request.task.done()
    await assert_whole(request)
    assert holders(engine) == [third.service.id]


@simulated
async def test_equal_numerics_are_preferred_and_others_change_the_fingerprint():
    world, _, (first,) = await split_fleet()
    other, same = add_stage(world, numerics="b"), add_stage(world)
    for lost, expected in ((first, "w-a"), (same, "w-b")):
        lost.kill()
        await asyncio.sleep(5)
        assert [s.fingerprint for s in world.first_gateway.fleet.engines.values()] == [expected]
    await assert_whole(world.request(words(10), 3))
    assert other.device.loads == 1


@simulated
async def test_a_stage_with_other_weights_takes_no_layers(caplog):
    world, engine, (stage,) = await split_fleet()
    stranger = add_stage(world, weights="x")
    stage.kill()
    await asyncio.sleep(10)
    assert (holders(engine), stranger.device.loads) == ([], 0)
    assert caplog.text.count(f"not using {stranger.service.id} on host: it has other weights") == 1


@simulated
async def test_two_engines_that_want_the_same_stages_do_not_get_one_each():
    world = World()
    first, second = add_stage(world), add_stage(world)
    engines = [add_split_engine(world, "remote,remote") for _ in range(2)]
    send = world.network.send

    def each_is_closer_to_one(sender, subject, data, headers):
        world.network.hop_s = 0.002 if (sender, subject.rpartition(".")[2]) in far else 0.001
        send(sender, subject, data, headers)

    far = {(engines[0], second.service.id), (engines[1], first.service.id)}
    world.network.send = each_is_closer_to_one
    await asyncio.sleep(10)
    assert sorted(len(holders(engine)) for engine in engines) == [0, 2]
    assert sum(engine.starting.done() for engine in engines) == 1


@simulated
async def test_a_restarted_engine_finds_its_layers_loaded_and_no_old_sequence():
    world, engine, (stage,) = await split_fleet()
    request = await streaming(world)
    engine.kill()
    add_split_engine(world)
    await assert_whole(request)
    assert stage.device.loads == 1
    assert len(stage.stages.model.sequences) == 1


@simulated
async def test_a_draining_stage_stays_for_a_sequence_that_has_no_window_yet():
    store = ToyStore()
    world, engine, (stage,) = await split_fleet(store=store)
    store.answer_s = 0.45
    request = world.request(words(100), 5)
    await asyncio.sleep(0.01)
    await stage.service.drain(60)
    assert request.task.done()
    await assert_whole(request)
    assert (len(store.entries), holders(engine)) == (100 // 16, [])


@simulated
async def test_a_stage_that_hangs_while_loading_gives_way_to_a_spare():
    world = World()
    hung, spare = add_stage(world, load_s=1000), add_stage(world)
    engine = add_split_engine(world)
    await engine.starting
    assert "no progress" in hung.service.failure.result()
    assert holders(engine) == [spare.service.id]


@simulated
async def test_a_request_that_finds_no_stage_in_time_is_told_so():
    world, _, (stage,) = await split_fleet()
    request = await streaming(world)
    stage.kill()
    await request
    assert "waits for a stage to take layers 1 to 1" in request.error.message

import asyncio

import msgpack
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from bellpull import _core
from bellpull.bus.memory import MemoryBus
from bellpull.bus.parts import Joiner, cut
from bellpull_schemas import asyncapi, codec, messages, pages, subjects
from testing.processes import ROOT

CANCEL = {"type": "Cancel", "gateway": "g", "attempts": [1]}


def test_a_message_is_plain_msgpack_with_its_version_first():
    assert msgpack.unpackb(codec.encode(messages.Cancel("g", [1]))) == [7, CANCEL]


def test_an_unknown_field_is_ignored():
    assert codec.decode(msgpack.packb([7, {**CANCEL, "later": 1}])) == messages.Cancel("g", [1])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (msgpack.packb([1, CANCEL]), "version 1"),
        (msgpack.packb([7, {"type": "Later"}]), "malformed"),
        (msgpack.packb([7, {**CANCEL, "gateway": "a.> b"}]), "malformed"),
        (msgpack.packb([7, {**CANCEL, "gateway": "a\n"}]), "malformed"),
        (b"\x92\x04" + b"\x91" * 100_000, "malformed"),
        (b"", "malformed"),
    ],
    ids=range(6),
)
async def test_a_bad_message_is_logged_and_dropped(data, cause, caplog):
    bus, received = MemoryBus(), []
    bus.subscribe("s", lambda message, headers: received.append(message))
    bus.deliver("s", data, {})
    bus.publish("s", messages.Resync())
    await asyncio.sleep(0)
    assert received == [messages.Resync()]
    assert cause in caplog.text


@given(st.binary(max_size=5000), st.integers(256, 2000), st.integers(0, 600))
def test_parts_fit_the_brokers_limit_and_join_again(data, limit, header_size):
    joiner, results = Joiner(), []
    for part, headers in cut(data, {"tracestate": "x" * header_size}, limit):
        block = "NATS/1.0\r\n" + "".join(f"{k}: {v}\r\n" for k, v in headers.items()) + "\r\n"
        assert len(block) + len(part) <= limit
        results.append(joiner.add(part, headers))
    assert results == [None] * (len(results) - 1) + [data]


def test_a_message_that_lost_a_part_is_never_delivered():
    parts = list(cut(bytes(1000), {}, 300))
    for lost in range(len(parts)):
        joiner = Joiner()
        assert not any(joiner.add(*part) for part in parts[:lost] + parts[lost + 1 :])


def test_asyncapi_yaml_is_current_and_has_every_message():
    listed = {kind for _, kinds in subjects.CHANNELS.values() for kind in kinds}
    assert listed == set(messages.Message.__subclasses__())
    assert yaml.safe_load((ROOT / "schemas/asyncapi.yaml").read_text()) == asyncapi.document()


def test_the_core_and_the_bus_agree_on_a_page():
    assert pages.PAGE_TOKENS == _core.PAGE_TOKENS

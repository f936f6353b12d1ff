"""Structured output on a real model with random weights, which would never write it unaided."""

import asyncio
import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import jsonschema
import msgspec
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from bellpull.engine.grammar import process
from bellpull.engine.grammar.protocol import GrammarSetup, MaskOrder, MaskOrders
from bellpull.workers import parent
from bellpull.workers.child import framed
from bellpull_schemas.messages import Failure
from tests.support.caller import serving
from tests.support.families import write_family

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 3, "maxLength": 12},
        "age": {"type": "integer", "minimum": 18, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "猫"]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
JSON = LLMatcher.grammar_from_json_schema(SCHEMA, overrides={"whitespace_flexible": False})
PATTERN = r"([a-f]{3}-[0-9]{2} ){12}"
LONG = LLMatcher.grammar_from_regex(PATTERN)
PROMPT = list(range(10, 40))


@pytest.fixture(scope="module")
def decode(tiny):
    return Tokenizer.from_file(str(tiny / "tokenizer.json")).decode


async def until(condition):
    """Looks after every turn of the event loop, and so after every window."""
    while not condition():
        await asyncio.sleep(0)


def grammar_process(caplog):
    return int(re.findall(r"grammars run in process (\d+)", caplog.text)[-1])


def test_a_hundred_seeded_replies_fit_their_schema(tiny, decode):
    async def main():
        async with serving(tiny) as caller:
            asked = [caller.ask(PROMPT, 200, seed=seed, grammar=JSON) for seed in range(100)]
            return await asyncio.gather(*asked)

    answers = asyncio.run(main())
    assert {answer.record.finish for answer in answers} == {"stop"}
    texts = {decode(answer.tokens) for answer in answers}
    assert len(texts) == 100
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_the_text_survives_preemption_a_split_several_replies_and_failover(tiny, decode):
    options = {"grammar": LONG, "seed": 4, "ignore_eos": True}

    async def main():
        async with serving(tiny, batch=1) as caller:
            alone = await asyncio.gather(*caller.ask_for(4, PROMPT, 200, **options))
        async with serving(tiny, kv_tokens=256, batch=6, layer_split="2") as caller:
            resumed = caller.ask(PROMPT, 200, generated=alone[0].tokens[:17], **options)
            together = await asyncio.gather(resumed, *caller.ask_for(4, PROMPT, 200, **options))
            assert caller.scheduler.kv_cache.preemptions
        return [a.tokens for a in alone], [a.tokens for a in together]

    alone, together = asyncio.run(main())
    assert together == [alone[0], *alone]
    assert all(re.fullmatch(PATTERN, decode(tokens)) for tokens in alone)


def test_a_grammar_that_fails_ends_only_its_own_sequence(tiny, decode):
    async def main():
        async with serving(tiny) as caller:
            return await asyncio.gather(
                caller.ask(PROMPT, 200, grammar="start: missing_rule"),
                caller.ask(PROMPT, 200, grammar=LONG, generated=[200]),
                caller.ask(PROMPT, 200, grammar=LONG),
            )

    broken, astray, sound = asyncio.run(main())
    assert (broken.record.finish, astray.record.finish) == ("error", "error")
    assert "missing_rule" in broken.record.error.message
    assert re.fullmatch(PATTERN, decode(sound.tokens))


@pytest.mark.parametrize(
    ("family", "ending"),
    [("mistral", signal.SIGCONT), ("gemma3", signal.SIGKILL), ("qwen3_5", signal.SIGCONT)],
)
def test_others_go_on_while_masks_stall_and_the_text_is_unharmed(tmp_path, caplog, family, ending):
    caplog.set_level(logging.INFO)

    async def main():
        async with serving(write_family(tmp_path, family)) as caller:
            usual = await caller.ask(PROMPT, 200, grammar=LONG)
            stalled, sequences = caller.ask(PROMPT, 200, grammar=LONG), caller.scheduler.sequences
            await until(lambda: sequences and sequences[0].position > len(PROMPT) + 20)
            os.kill(grammar_process(caplog), signal.SIGSTOP)
            free = await caller.ask(PROMPT, 100, ignore_eos=True)
            assert (len(free.tokens), stalled.record) == (100, None)
            os.kill(grammar_process(caplog), ending)
            assert (await stalled).tokens == usual.tokens

    asyncio.run(main())


@pytest.mark.parametrize("command", [("false",), ("/no/such/program",)])
def test_a_grammar_process_that_keeps_dying_is_reported(tiny, monkeypatch, command):
    monkeypatch.setattr(process, "COMMAND", command)

    async def main():
        async with serving(tiny) as caller:
            return await asyncio.gather(caller.ask(PROMPT, 9, grammar=LONG), caller.ask(PROMPT, 1))

    constrained, free = asyncio.run(main())
    assert constrained.record.error == Failure("grammar_failed", "its process ended twice")
    assert len(free.tokens) == 1


def test_a_tokenizer_may_have_more_tokens_than_the_model(tiny, tmp_path, decode):
    """As Gemma 3 1B's has."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    logits = json.loads((folder / "config.json").read_text())["vocab_size"]
    tokenizer.add_special_tokens([f"<extra{n}>" for n in range(logits)])
    tokenizer.save(str(folder / "tokenizer.json"))

    async def main():
        async with serving(folder) as caller:
            return await caller.ask(PROMPT, 200, grammar=LONG)

    answer = asyncio.run(main())
    assert answer.record.error is None
    assert re.fullmatch(PATTERN, decode(answer.tokens))


# It dies before it has answered anything that came with the fatal grammar.
FRAGILE_WORKER = """
import os
from bellpull.engine.grammar import worker
take = worker.MaskWorker.take
def take_or_die(self, orders):
    if any(order.grammar == "fatal" for order in orders.new):
        os._exit(1)
    take(self, orders)
worker.MaskWorker.take = take_or_die
worker.main()
"""


def test_grammars_that_kill_the_process_take_no_other_along(tiny, decode, monkeypatch):
    monkeypatch.setattr(process, "COMMAND", (sys.executable, "-c", FRAGILE_WORKER))

    async def main():
        async with serving(tiny, batch=4) as caller:
            grammars = (LONG, "fatal", LONG, "fatal")
            return await asyncio.gather(*(caller.ask(PROMPT, 200, grammar=g) for g in grammars))

    answers = asyncio.run(main())
    assert [answer.record.finish for answer in answers] == ["stop", "error"] * 2
    assert all(re.fullmatch(PATTERN, decode(answer.tokens)) for answer in answers[::2])


def test_the_process_ends_with_an_engine_that_was_killed(tiny):
    """An answer that was never read makes that a reset of the socket, and not its plain end."""
    setup = GrammarSetup((tiny / "tokenizer.json").read_text(), 300, [1])
    ours, theirs = socket.socketpair()
    with theirs:
        worker = subprocess.Popen(process.COMMAND, stdin=theirs, stdout=theirs)
    with ours:
        for message in (setup, MaskOrders([MaskOrder(0, LONG, [], ())], [])):
            ours.sendall(framed(msgspec.msgpack.encode(message)))
        assert ours.recv(1, socket.MSG_PEEK)
    assert worker.wait(300) == 0


def test_a_frozen_process_is_replaced(tiny, decode, caplog, monkeypatch):
    monkeypatch.setattr(parent, "HANG_TICKS", 4)
    caplog.set_level(logging.INFO)

    async def main():
        async with serving(tiny) as caller:
            answer = caller.ask(PROMPT, 200, grammar=LONG)
            await until(lambda: len(answer.tokens) > 5)
            os.kill(int(re.search(r"run in process (\d+)", caplog.text)[1]), signal.SIGSTOP)
            return await answer

    assert re.fullmatch(PATTERN, decode(asyncio.run(main()).tokens))
    assert "the grammar process is hung" in caplog.text


STUCK_WORKER = """
import itertools, time
from bellpull.engine.grammar import worker
compile_anew = worker.MaskWorker._compile_anew
worker.MaskWorker._compile_anew = lambda *a: {} if a[1] == "stuck" else compile_anew(*a)
worker.STUCK_ORDER_TICKS = 2
worker.main()
"""


@pytest.mark.parametrize(
    "forever", ["time.sleep(999)", "any(map(time.sleep, itertools.repeat(0)))"]
)
def test_a_grammar_that_never_ends_fails_alone_and_holds_up_no_other_key(
    tiny, monkeypatch, forever
):
    monkeypatch.setattr(process, "COMMAND", (sys.executable, "-c", STUCK_WORKER.format(forever)))
    monkeypatch.setattr(parent, "HANG_TICKS", 4)

    async def main():
        async with serving(tiny, batch=4) as caller:
            stuck = caller.ask_for(3, PROMPT, 9, grammar="stuck", tenant="a")
            other = await caller.ask(PROMPT, 9, grammar=LONG, tenant="b")
            assert (other.record.finish, stuck[0].record) == ("length", None)
            for answer in stuck[1:]:
                caller.cancel(answer)
            return await stuck[0]

    assert asyncio.run(main()).record.error == Failure("grammar_failed", "its process ended twice")


def test_a_grammar_that_keeps_the_gil_for_ever_fails(tiny, monkeypatch):
    program = STUCK_WORKER.format("any(itertools.repeat(0))")
    monkeypatch.setattr(process, "COMMAND", (sys.executable, "-c", program))

    async def main():
        async with serving(tiny) as caller:
            return await caller.ask(PROMPT, 9, grammar="stuck")

    assert asyncio.run(main()).record.error == Failure("grammar_failed", "its process ended twice")

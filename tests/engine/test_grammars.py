"""Structured output on a real model with random weights, which would never write it unaided."""

import asyncio
import json
import logging
import os
import re
import signal

import jsonschema
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from bellpull.engine.grammar import process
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
        async with serving(tiny, slots=1) as caller:
            alone = await asyncio.gather(*caller.ask_for(4, PROMPT, 200, **options))
        async with serving(tiny, kv_tokens=256, slots=6, layer_split="2") as caller:
            resumed = caller.ask(PROMPT, 200, generated=alone[0].tokens[:17], **options)
            together = await asyncio.gather(resumed, *caller.ask_for(4, PROMPT, 200, **options))
            assert caller.scheduler.memory.preemptions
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
    assert re.match("the grammar failed: .*missing_rule", broken.record.error, re.DOTALL)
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
    assert constrained.record.error == "the grammar failed: its process ended twice"
    assert len(free.tokens) == 1

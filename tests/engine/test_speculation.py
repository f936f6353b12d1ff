"""Drafts never change a text, are taken where they pay, and are left alone where they do not."""

import asyncio

import pytest
from llguidance import LLMatcher

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler.speculation.lookup import PromptLookup
from bellpull.engine.scheduler.speculation.speculator import Speculation
from tests.support.caller import Caller, serving
from tests.support.draft_layers import add_draft_layer
from tests.support.families import write_family
from tests.support.models import write_tiny
from tests.support.simulation import World, simulate, simulated, toy_draft
from tests.support.toy import ToyModel, solo, words

SETTINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.3, "top_k": 3, "logprobs": 2},
    "penalties": {
        "temperature": 0,
        "repeat_penalty": 1.02,
        "repeat_last_n": 5,
        "frequency_penalty": 0.02,
        "presence_penalty": 0.05,
    },
    "dry": {"temperature": 0, "dry_multiplier": 0.02, "dry_base": 1.2, "dry_last_n": 40},
    "grammar": {"temperature": 0, "grammar": LLMatcher.grammar_from_regex(r"([a-z]{6}, ){30}")},
}


async def replies(folder, **settings):
    """Each of SETTINGS alone, and then all of them at once with two replies each."""
    prompt = words(20) * 2
    async with serving(folder, **settings) as caller:
        answers = [await caller.ask(prompt, 80, ignore_eos=True, **s) for s in SETTINGS.values()]
        asked = [caller.ask_for(2, prompt, 80, ignore_eos=True, **s) for s in SETTINGS.values()]
        return answers + await asyncio.gather(*(answer for pair in asked for answer in pair))


@pytest.fixture(scope="module")
def plain(tiny):
    return asyncio.run(replies(tiny))


@pytest.mark.parametrize(
    "layout", [{}, {"layer_split": "2", "batch": 6, "kv_tokens": 384}], ids=str
)
@pytest.mark.parametrize("draft", ["lookup", "itself", "stranger"])
def test_the_text_is_that_of_plain_decoding(tiny, tmp_path, plain, draft, layout):
    folder = write_tiny(tmp_path, seed=1) if draft == "stranger" else {"itself": tiny}.get(draft)
    answers = asyncio.run(replies(tiny, drafts=8, draft_folder=folder, **layout))
    assert [(a.tokens, a.logprobs) for a in answers] == [(a.tokens, a.logprobs) for a in plain]
    records = [answer.record for answer in answers]
    assert 0 < sum(r.accepted for r in records) < sum(r.drafted for r in records)
    if draft == "itself":  # a late mask may keep the grammar from its drafts
        assert all(r.accepted > 40 for r in records[:4])


def test_a_draft_model_may_have_a_shorter_head(tiny, tmp_path):
    async def reply(**settings):
        async with serving(tiny, **settings) as caller:
            options = {"ignore_eos": True, "logit_bias": [(290, 3.0)], "repeat_penalty": 1.1}
            return await caller.ask([*words(20), 299], 60, **options)

    small = write_tiny(tmp_path, seed=1, vocab_size=260)
    plain, drafted = asyncio.run(reply()), asyncio.run(reply(drafts=8, draft_folder=small))
    assert drafted.tokens == plain.tokens
    assert max(plain.tokens) >= 260
    assert drafted.record.drafted > 0


def test_sliding_layers_take_drafts_too(tmp_path):
    folder = write_family(tmp_path, "gemma3")
    plain = asyncio.run(replies(folder))
    answers = asyncio.run(replies(folder, drafts=8, draft_folder=folder, batch=4, kv_tokens=384))
    assert [(a.tokens, a.logprobs) for a in answers] == [(a.tokens, a.logprobs) for a in plain]
    assert 0 < sum(a.record.accepted for a in answers) < sum(a.record.drafted for a in answers)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen4"])
def test_recurrent_layers_take_drafts_from_their_own_layer_and_the_prompt(tmp_path, name):
    add_draft_layer(folder := write_family(tmp_path / "model", name), name)
    plain = asyncio.run(replies(folder))
    answers = asyncio.run(replies(folder, drafts=8, batch=4, kv_tokens=384, layer_split="2"))
    assert [(a.tokens, a.logprobs) for a in answers] == [(a.tokens, a.logprobs) for a in plain]
    assert 0 < sum(a.record.accepted for a in answers) < sum(a.record.drafted for a in answers)


def test_a_lookup_copies_what_followed_the_longest_latest_match():
    lookup = PromptLookup()
    lookup.follow([1, 2, 3, 4, 10, 11, 12, 1, 2, 3, 4, 20, 21, 22, 3, 4, 30, 31, 1, 2, 3, 4])
    assert lookup.guess(3, 0.01) == (20, 21, 22)
    assert lookup.guess(3, 0.4) == (20,)


def test_a_lookup_runs_on_through_a_loop():
    lookup = PromptLookup()
    lookup.follow([9, *[70_000, 0xD800] * 6])
    assert lookup.guess(5, 0.1) == (70_000, 0xD800, 70_000, 0xD800, 70_000)


def test_a_lookup_stops_guessing_where_matches_mislead():
    lookup, tokens, guessed = PromptLookup(), [], []
    for fresh in range(100, 140):
        tokens += [fresh, 1, 2, 3, 4]
        lookup.follow(tokens)
        guessed.append(bool(lookup.guess(8, 0.2)))
    assert (guessed[1], any(guessed[20:])) == (True, False)


class Stranger(ToyModel):
    def sample(self, *arguments):
        return super().sample(*arguments) + 1


def timed(draft, clients=1, tokens=400, prompt=40, n=1, layer_steps=0.0, **engine):
    """Simulated seconds, and the records. The draft model costs a fifth of the served one."""

    async def main():
        world = World()
        world.allocator()
        speculation = (
            Speculation(8, draft and toy_draft(draft()), layer_steps)
            if draft or layer_steps
            else None
        )
        engine.setdefault("config", SchedulerConfig(32))
        world.engine(speculation=speculation, **engine)
        caller, loop = Caller.within(world), asyncio.get_running_loop()
        await asyncio.sleep(0.3)
        began, prompts = loop.time(), [words(prompt, client) for client in range(clients)]
        answers = [a for p in prompts for a in caller.ask_for(n, p, tokens, ignore_eos=True)]
        await asyncio.gather(*answers)
        assert all(a.tokens == solo(a.submit.prompt, tokens, 0, a.choice) for a in answers)
        return loop.time() - began, [answer.record for answer in answers]

    return simulate(main())


@pytest.mark.parametrize("config", [SchedulerConfig(1), SchedulerConfig(2, 2, 2)], ids=str)
def test_a_draft_model_that_is_right_doubles_the_speed(config):
    assert timed(None, config=config)[0] > 2 * timed(ToyModel, config=config)[0]


@pytest.mark.parametrize("prompt", [40, 2000])
@pytest.mark.parametrize("clients", [1, 4])
def test_a_draft_model_that_is_wrong_costs_under_three_percent(clients, prompt):
    load = {"clients": clients, "prompt": prompt}
    assert timed(None, **load)[0] > 0.97 * timed(Stranger, **load)[0]


@pytest.mark.parametrize("config", [SchedulerConfig(1), SchedulerConfig(2, 2, 2)], ids=str)
def test_a_draft_layer_that_is_right_doubles_a_recurrent_models_speed(config):
    engine = {"config": config, "layers": (0, True)}
    seconds, (record,) = timed(None, layer_steps=0.1, **engine)
    assert timed(None, **engine)[0] > 2 * seconds
    assert record.accepted == record.drafted


def test_nothing_is_drafted_under_load():
    _, records = timed(ToyModel, clients=32, tokens=60)
    assert sum(record.drafted for record in records) < 0.05 * 32 * 60


@simulated
async def test_a_draft_model_is_told_to_forget_only_what_it_was_given():
    """Or an engine that is always too busy to draft would pile up the ids of ended sequences."""
    draft, windows = toy_draft(), []
    submit = draft.executor.submit
    draft.executor.submit = lambda window: (windows.append(window), submit(window))
    world = World()
    world.allocator()
    world.engine(SchedulerConfig(32), speculation=Speculation(8, draft))
    caller = Caller.within(world)
    await asyncio.sleep(0.3)
    await caller.ask(words(4000), 3, ignore_eos=True)  # too long a prompt for so short a reply
    assert not windows
    for seed in range(3):
        await caller.ask(words(5, seed), 30, ignore_eos=True)
    added = [new.id for window in windows for new in window.added]
    assert [name for window in windows for name in window.removed] == added[:-1] != []


@pytest.mark.parametrize("layers", [(0, False), (20, False)])
def test_borrowed_pages_keep_the_draft_models_cache_right(layers):
    """Through shared prompts and preemptions. A wrong row there would show as a wrong draft."""
    load = {"clients": 2, "n": 2, "tokens": 150, "costs": (0.05, 0.001), "layers": layers}
    _, records = timed(ToyModel, config=SchedulerConfig(4, 2, 2), kv_tokens=400, **load)
    assert all(r.accepted > 75 and r.drafted - r.accepted <= 1 for r in records)

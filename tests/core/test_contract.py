"""Windows as the scheduler sends them: lasting sequences, SAMPLED tokens, masks and faults."""

import select
import time
from itertools import pairwise

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from bellpull import _core, _testing
from bellpull_schemas.sampling import Breakers, Sampling
from bellpull_schemas.window import (
    NO_TOKEN,
    SAMPLED,
    Copy,
    Embeddings,
    Masks,
    NewSequence,
    Output,
    Pool,
    Span,
    TableEdit,
    Window,
    WindowResult,
)
from testing.core import GREEDY, Core, add_output, add_span, floats_of, new_window
from tests.support.steps import CPU, Steps

PROMPT = list(range(5, 25))
PENALISED = Sampling(
    seed=3,
    temperature=0.5,
    repeat_penalty=1.4,
    frequency_penalty=0.5,
    dry_multiplier=0.8,
    dry_breakers=[Breakers([9], [[]])],
    logit_bias=[(7, 1.0)],
    logprobs=3,
)
CONSTRAINED = Sampling(grammar="any")
STEPS = 20


class Paced(Core):
    def __init__(self, stages, window_s=0.0):
        pace = _testing.Pace()
        pace.set(int(window_s * 1e9))
        self.pipeline = _core.Pipeline([_testing.paced_stage(pace, 300)] * stages)
        assert self.pipeline.wait_ready(120)


@pytest.fixture(params=["one stage", "two stages", "paced"])
def core(request, tiny):
    if request.param == "paced":
        return Paced(2)
    return Core(tiny, cuts=[2] if request.param == "two stages" else [])


def prefill(sampling=GREEDY, sequence=0):
    pages = [3 * sequence + page for page in range(3)]
    return Window(
        0,
        added=[NewSequence(sequence, PROMPT, len(PROMPT), sampling)],
        edits=[TableEdit(sequence, Pool.PAGES, 0, pages)],
        tokens=PROMPT,
        spans=[Span(sequence, 0, len(PROMPT))],
        outputs=[Output(sequence, len(PROMPT) - 1, len(PROMPT))],
    )


def decode(step, *tokens):
    """Of sequence 0. The tokens after the first are drafts."""
    position = len(PROMPT) + step
    return Window(
        1 + step,
        tokens=list(tokens),
        spans=[Span(0, position, len(tokens))],
        outputs=[Output(0, row, position + row + 1) for row in range(len(tokens))],
    )


def untimed(results):
    assert not any(result.error for result in results)
    return [replace(result, timings=[]) for result in results]


def through_msgpack(value, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)


def test_a_sequence_that_lives_on_samples_as_one_that_is_sent_whole(tiny):
    core, tokens = Core(tiny, cuts=[2]), list(PROMPT)
    (result,) = core.run(prefill(PENALISED))
    for step in range(STEPS):
        tokens += result.tokens
        core.run(decode(step, tokens[-1], 1, 1, 1))  # drafts, which must leave no trace
        (result,) = core.run(decode(step, tokens[-1]))
        whole = add_span(new_window(), tokens, 0, [10, 11, 12])
        add_output(
            whole, len(tokens) - 1, len(tokens), PENALISED, tokens, prompt_length=len(PROMPT)
        )
        (expected,) = Core(tiny).run(whole)
        assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)


def test_sampled_tokens_give_the_text_of_one_window_at_a_time(core):
    expected = core.run(prefill(PENALISED))
    for step in range(STEPS):
        expected += core.run(decode(step, *expected[-1].tokens))
    again = replace(prefill(PENALISED), removed=[0])
    found = core.run(again, *(decode(step, SAMPLED) for step in range(STEPS)))
    assert untimed(found) == untimed(expected)
    assert len({result.tokens[0] for result in found}) > STEPS / 2
    for before, after in pairwise(found):
        first = after.timings[0]
        assert before.timings[-1].finished <= first.free <= first.answered <= first.finished


@pytest.mark.parametrize("cuts", [[], [2]])
def test_windows_and_results_survive_msgpack(tiny_moe, cuts):
    fork = Window(
        1,
        added=[NewSequence(1, PROMPT, len(PROMPT), PENALISED, choice=1)],
        edits=[TableEdit(1, Pool.PAGES, 0, [0, 7])],
        copies=[Copy(Pool.PAGES, 1, 7)],
        tokens=[SAMPLED, 8, 9],
        spans=[Span(0, len(PROMPT), 1), Span(1, len(PROMPT), 2)],
        outputs=[Output(0, 0, 21), Output(1, 1, 21, scored=9), Output(1, 2, 22)],
        keep_logits=True,
    )
    windows = [prefill(PENALISED), fork, decode(1, SAMPLED), Window(3, removed=[0, 1])]
    direct = Core(tiny_moe, cuts=cuts, expert_slots=8).run(*windows)
    carried = Core(tiny_moe, cuts=cuts, expert_slots=8).run(*through_msgpack(windows, list[Window]))
    assert untimed(carried) == untimed(direct)
    assert [result.id for result in direct] == [0, 1, 2, 3]
    forked = direct[1]
    assert (len(forked.vectors), len(forked.logprobs), len(forked.lookups)) == (3, 3, 2)
    assert direct[0].expert_demand
    assert direct[0].timings[0].fetches
    results = direct + Core(tiny_moe).run(decode(0, 1))
    assert through_msgpack(results, list[WindowResult]) == results


def test_embeddings_survive_msgpack():
    rows = np.random.default_rng(0).normal(size=(6, 32)).astype(np.float32)
    encoder = Steps(CPU, [32, 96], [_core.Reshape(0, 1)])
    results = encoder.run(through_msgpack(encoder.window(rows), Window))
    assert floats_of(through_msgpack(results, list[WindowResult])).tobytes() == rows.tobytes()


def edit(pool, first, *entries):
    return {"edits": [TableEdit(0, pool, first, list(entries))]}


def span(position, rows=1, sequence=0):
    return {"spans": [Span(sequence, position, rows)]}


def penalised(tokens, position, **settings):
    sampling = Sampling(repeat_penalty=2, **settings)
    return {"added": [NewSequence(1, tokens, 0, sampling)], "outputs": [Output(1, 0, position)]}


FAULTS = [
    ({"tokens": [300]}, "vocabulary"),
    ({"tokens": [-2]}, "vocabulary"),
    ({"tokens": [2**32 + 1]}, "vocabulary"),
    ({"tokens": [2**70]}, "vocabulary"),
    ({"tokens": [1, 1]}, "no span"),
    (span(20, rows=2), "outside the window"),
    (span(20, rows=0), "outside the window"),
    (span(20, sequence=9), "unknown sequence"),
    (span(-1), "out of range"),
    (span(2**31 - 1), "out of range"),
    (span(48), "too few pages"),
    (span(22), "gap"),
    ({"removed": [0]}, "unknown sequence"),
    ({"added": [NewSequence(0, [], 0, GREEDY)]}, "already there"),
    (edit(Pool.PAGES, 0, -1), "too few pages"),
    (edit(Pool.PAGES, 4, 9) | span(64), "too few pages"),
    (edit(Pool.PAGES, 0, 2**31), "outside its pool"),
    (edit(Pool.PAGES, 0, -2), "outside its pool"),
    (edit(Pool.PAGES, -1, 0), "outside its table"),
    (edit(Pool.PAGES, 2**31 - 1, 0), "outside its table"),
    (edit(3, 0, 0), "unknown pool"),
    ({"edits": [TableEdit(9, Pool.PAGES, 0, [0])]}, "unknown sequence"),
    ({"copies": [Copy(Pool.PAGES, 0, 2**31)]}, "outside its pool"),
    ({"copies": [Copy(-1, 0, 1)]}, "unknown pool"),
    ({"embeddings": [Embeddings(0, b"odd")]}, "whole floats"),
    ({"outputs": [Output(9, 0, 21)]}, "unknown sequence"),
    ({"outputs": [Output(0, 1, 21)]}, "follow the rows"),
    ({"outputs": [Output(0, 0, -1)]}, "out of range"),
    ({"outputs": [Output(0, 0, 21, scored=300)]}, "vocabulary"),
    (penalised([1], 2), "beyond"),
    (penalised([300], 1), "vocabulary"),
    (penalised([1], 1, logit_bias=[(300, 1.0)]), "vocabulary"),
    ({"tokens": [SAMPLED]} | span(19), "no earlier window"),
]


def test_a_bad_window_fails_and_the_next_runs(core):
    start = replace(prefill(), removed=[0, 1])
    expected = core.run(start, decode(0, 1))[1].tokens
    for changes, fault in FAULTS:
        _, failed, _, after = core.run(start, replace(decode(0, 1), **changes), start, decode(0, 1))
        assert (failed.error.code, failed.tokens) == ("window_failed", [NO_TOKEN]), changes
        assert fault in failed.error.message, changes
        assert after.tokens == expected


def test_a_value_of_the_wrong_type_is_not_submitted(core):
    with pytest.raises(TypeError):
        core.pipeline.submit(replace(prefill(), tokens=["one"]))
    assert not core.run(prefill())[0].error


def test_every_stage_takes_the_changes_of_a_refused_window(core):
    bad_edit = TableEdit(9, Pool.PAGES, 0, [0])
    for changes in ({"tokens": [300] * len(PROMPT)}, {"edits": [bad_edit, *prefill().edits]}):
        refused = replace(prefill(), removed=[0], **changes)
        results = core.run(refused, replace(prefill(), added=[], edits=[]))
        assert [bool(result.error) for result in results] == [True, False]


def test_a_token_that_a_failed_window_was_to_sample_fails_its_window(core):
    results = core.run(prefill(), decode(0, 300), decode(1, SAMPLED), decode(2, SAMPLED))
    assert all("was to sample" in result.error.message for result in results[2:])


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_a_pipeline_closes_while_its_first_stage_waits_for_a_token(stages):
    pipeline = Paced(stages, window_s=0.05).pipeline
    for window in (prefill(), *(decode(step, SAMPLED) for step in range(STEPS))):
        pipeline.submit(window)
    time.sleep(0.07)
    pipeline.close()
    assert len(pipeline.collect()) < STEPS


def only(token):
    return (1 << token).to_bytes(38, "little")


def test_masks_may_come_before_their_sequence_and_each_draft_has_its_own(core):
    core.pipeline.send_masks(Masks(0, 20, [only(299)]))
    assert core.run(prefill(CONSTRAINED))[0].tokens == [299]
    core.pipeline.send_masks(Masks(0, 21, [only(4), only(40), only(5)[:37]]))
    assert core.run(decode(0, 299, 4, 40, 5))[0].tokens == [4, 40, NO_TOKEN, NO_TOKEN]


def test_masks_may_come_while_their_window_runs():
    pipeline = Paced(2, window_s=0.2).pipeline
    pipeline.submit(prefill(CONSTRAINED))
    pipeline.send_masks(Masks(0, 20, [only(7)]))
    assert select.select([pipeline.fd], [], [], 60)[0]
    assert pipeline.collect()[0].tokens == [7]


def test_late_masks_cost_a_window_one_wait_and_only_their_own_tokens(core):
    window = prefill()
    for sequence in range(1, 201):
        window.added.append(NewSequence(sequence, PROMPT, 20, CONSTRAINED))
        window.outputs.append(Output(sequence, 19, 20))
        core.pipeline.send_masks(Masks(sequence, 19, [only(7)]))
    (result,) = core.run(window)
    assert result.tokens[0] >= 0
    assert result.tokens[1:] == [NO_TOKEN] * 200
    assert 0.01 <= result.mask_wait_s < 1  # a wait for each would make 2 s
    core.pipeline.send_masks(Masks(1, 20, [only(7)]))
    retry = replace(prefill(), added=[], outputs=[Output(1, 19, 20)])
    assert core.run(retry)[0].tokens == [7]


def test_a_sequences_masks_go_with_it(core):
    core.pipeline.send_masks(Masks(0, 20, [only(7)]))
    again = replace(prefill(CONSTRAINED), removed=[0])
    assert [r.tokens for r in core.run(prefill(CONSTRAINED), again)] == [[7], [NO_TOKEN]]

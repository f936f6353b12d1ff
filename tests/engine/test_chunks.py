"""A long prompt beside a chat, on a model whose rows cost more the further in they lie."""

import pytest

from bellpull.engine.config import SchedulerConfig
from tests.support.rig import Rig
from tests.support.toy import words


def windows_beside_a_chat(step_s, row_s, even_position):
    """The seconds and the prompt rows of each window, while 4,000 tokens are read."""
    rig, windows = Rig(SchedulerConfig(2)), []

    def seconds(batch):
        rows = [s.position + row for s in batch.window.spans for row in range(s.rows)]
        return step_s + sum(row_s * (1 + at / even_position) for at in rows)

    def step():
        rig.step()
        return seconds(rig.batches[-1]), rig.batches[-1].prefill_rows

    rig.seconds = seconds
    rig.add(words(30), 2000)
    for _ in range(5):
        step()
    long = rig.add(words(4000, 1), 1)
    while not long.finish:
        windows.append(step())
    return [w for w in windows[:-1] if w[1]]  # the last has only what is left


@pytest.mark.parametrize("even_position", [600, 2700, 10**6])
def test_the_chats_gaps_stay_near_a_tenth_of_a_second(even_position):
    seconds = [s for s, _ in windows_beside_a_chat(0.02, 0.0012, even_position)]
    assert max(seconds) < 0.11
    assert min(seconds[5:]) > 0.07


def test_a_slow_model_gives_a_prompt_a_few_steps_worth():
    seconds = [s for s, _ in windows_beside_a_chat(0.5, 0.02, 2700)]
    assert 1.2 < min(seconds[5:]) <= max(seconds) < 1.8


@pytest.mark.parametrize(("row_s", "rows"), [(1e-5, 64), (0.1, 8)])
def test_a_chunk_has_a_floor_and_a_ceiling(row_s, rows):
    assert {rows for _, rows in windows_beside_a_chat(0.002, row_s, 2700)} == {rows}

"""Checks of drafts in the core, for either back end."""

import numpy as np

from bellpull_schemas.window import Output, Span
from testing.core import add_span, floats_of, new_window
from tests.support.families import TOKENS

PAGES = list(range(12))
# A window's drafts, and how many of them are right.
ROUNDS = [(3, 0), (7, 7), (0, 0), (5, 2), (1, 1), (7, 6), (2, 0), (0, 0)]


def _window(tokens, position, drafts=0, wanted=0):
    """The next rows of the sequence that `prefill` began, each with an output."""
    window = new_window(keep_logits=True, tokens=tokens)
    window.spans.append(Span(0, position, len(tokens), 0, drafts, wanted))
    window.outputs = [Output(0, row, position + row + 1) for row in range(len(tokens))]
    return window


def _prefill(core, prompt):
    """In two chunks, and but for its last token."""
    first = add_span(new_window(), prompt[:20], 0, PAGES, state=0, history=prompt)
    second = new_window(tokens=prompt[20:-1], spans=[Span(0, 20, len(prompt) - 21)])
    assert [result.error for result in core.run(first, second)] == [None, None]


def assert_wrong_drafts_leave_no_trace(core, known):
    expected = core.logits(TOKENS[: known + 32], state=1)
    _prefill(core, TOKENS[:known])
    for drafts, right in ROUNDS:
        tokens = TOKENS[known - 1 : known + right] + [1] * (drafts - right)
        found = floats_of(core.run(_window(tokens, known - 1, drafts)))
        assert np.array_equal(found[: right + 1], expected[known - 1 : known + right])
        known += right + 1


def drafted(core, prompt, rounds=ROUNDS):
    """After each window: the tokens so far, and the draft layer's three guesses at the next."""
    truth, found = list(prompt), []
    _prefill(core, prompt)
    for _ in range(sum(right + 1 for _, right in rounds)):
        truth += core.run(_window(truth[-1:], len(truth) - 1))[0].tokens
    _prefill(core, prompt)
    known = len(prompt)
    for drafts, right in rounds:
        wrong = [(truth[known + right] + 1) % 259] * (drafts - right)
        (result,) = core.run(
            _window(truth[known - 1 : known + right] + wrong, known - 1, drafts, 3)
        )
        known += right + 1
        found.append((truth[:known], result.drafts[0]))
    return found

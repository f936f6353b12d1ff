"""A model with no weights. Its next token depends on all that it reads from its memories, so a
wrong page, state or image shows as wrong text."""

import random
from collections import defaultdict

import numpy as np

from bellpull_schemas.pages import PAGE_TOKENS

EOS = 0
VOCABULARY = 97


def _next_token(context, seed, choice):
    return hash((seed, choice, *context)) % VOCABULARY


def solo(prompt, count, seed=0, choice=0, eos=False):
    """The tokens that a sequence must get, worked out with no scheduler and no pages."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(_next_token(tokens, seed, choice))
        if eos and tokens[-1] == EOS:
            break
    return tokens[len(prompt) :]


def encode(pixels, rows):
    """A tile's rows, of one float each. They go where tokens would."""
    return np.array([[1000 + 100 * sum(pixels) + row] for row in range(rows)], np.float32)


class _Cache:
    def __init__(self):
        self._pages = defaultdict(lambda: [-1] * PAGE_TOKENS)

    def copy(self, copies):
        for source, target in copies:
            self._pages[target] = list(self._pages[source])

    def write(self, pages, at, value):
        assert pages[at // PAGE_TOKENS] >= 0
        self._pages[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] = value

    def read(self, pages, start, end):
        listed = pages[start // PAGE_TOKENS : (end - 1) // PAGE_TOKENS + 1]
        cells = [cell for page in listed for cell in self._pages[page]]
        return cells[start % PAGE_TOKENS :][: end - start]


class ToyModel:
    """Does what the core does, in the same order: copies, then stores, then reads.

    Sliding and recurrent layers hold digests of the whole past. Where those agree with the full
    pages they leave the text alone, so that `solo` stands for every kind of model.
    """

    def __init__(self, sliding_window=0, is_recurrent=False):
        self._window, self._is_recurrent = sliding_window, is_recurrent
        self._full, self._sliding, self._states = _Cache(), _Cache(), {}

    def run(self, plan):
        self._full.copy(plan.page_copies)
        self._sliding.copy(plan.sliding_copies)
        for source, target in plan.state_copies:
            self._states[target] = self._states.get(source)
        inputs = [token for span in plan.spans for token in span.tokens]
        for first, rows in plan.encoded:
            inputs[first : first + len(rows)] = rows[:, 0].astype(int).tolist()
        rows = [(s.sequence, at) for s in plan.spans for at in range(s.start, s.start + s.rows)]
        for (owner, at), value in zip(rows, inputs, strict=True):
            self._full.write(owner.pages, at, value)
        faults = self._partial_faults(rows, inputs) if self._window or self._is_recurrent else []
        for (owner, at), fault in zip(rows, faults, strict=False):
            if fault:
                self._full.write(owner.pages, at, -2)
        results = []
        for draw in plan.draws:
            owner, at = rows[draw.row]
            context, sequence = self._full.read(owner.pages, 0, at + 1), draw.sequence
            drawn = _next_token(context, sequence.sampling.seed, sequence.choice)
            if draw.is_scored:
                drawn = sequence.tokens[draw.position] + (min(context) < 0)
            results.append(drawn)
        return results

    def _partial_faults(self, rows, inputs):
        digests = {}
        for owner, at in dict(rows).items():
            digests[owner] = chain = [0]
            for value in self._full.read(owner.pages, 0, at + 1):
                chain.append(hash((chain[-1], value)))
        for owner, at in rows if self._window else ():
            self._sliding.write(owner.sliding_pages, at, digests[owner][at + 1])
        faults = []
        for (owner, at), value in zip(rows, inputs, strict=True):
            is_right = True
            if self._window:
                start = max(0, at - self._window + 1)
                seen = self._sliding.read(owner.sliding_pages, start, at + 1)
                is_right = seen == digests[owner][start + 1 : at + 2]
            if self._is_recurrent:
                before = self._states.get(owner.recurrent_state) if at else 0
                self._states[owner.recurrent_state] = after = hash((before, value))
                is_right = is_right and after == digests[owner][at + 1]
            faults.append(not is_right)
        return faults


def words(count, seed=0):
    return random.Random(seed).choices(range(1, 50), k=count)

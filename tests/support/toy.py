"""A model with no weights. Its next token depends on all that it reads from its memories, so a
wrong page, state or image shows as wrong text."""

import random
from array import array
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from bellpull import _core
from bellpull.engine.kv_cache.pages import pages_for
from bellpull_schemas.messages import Logprob, Lookups
from bellpull_schemas.pages import PAGE_TOKENS
from bellpull_schemas.window import SAMPLED, Pool, WindowResult

EOS = 0
VOCABULARY = 97
FIRST_IMAGE_VALUE = 1000
STATE_CELLS = 1 + _core.MAX_STATE_DRAFTS  # digests: after the last known row, and after each draft
ENTRY_BYTES = dict.fromkeys(Pool, 8 * PAGE_TOKENS) | {Pool.STATES: 8 * STATE_CELLS}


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
    return np.array(
        [[FIRST_IMAGE_VALUE + 100 * sum(pixels) + row] for row in range(rows)], np.float32
    )


def encoder(encode=None, is_stuck=lambda: False):
    return SimpleNamespace(encode=encode, is_stuck=is_stuck)


class _Cache:
    def __init__(self):
        self.pages = defaultdict(lambda: [-1] * PAGE_TOKENS)

    def copy(self, source, target):
        self.pages[target] = list(self.pages[source])

    def write(self, pages, at, value):
        assert pages[at // PAGE_TOKENS] >= 0
        self.pages[pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] = value

    def read(self, pages, start, end):
        listed = pages[start // PAGE_TOKENS : (end - 1) // PAGE_TOKENS + 1]
        cells = [cell for page in listed for cell in self.pages[page]]
        return cells[start % PAGE_TOKENS :][: end - start]


class _Sequence:
    """All that the windows have said of one."""

    def __init__(self, new, before):
        shared = [] if new.sampling else before.history[: new.prompt_length]
        self.history, self.choice = shared + new.tokens, new.choice
        self.sampling = new.sampling or before.sampling
        self.tables = {pool: [] for pool in Pool}
        self.pages, self.sliding_pages, self.states = self.tables.values()
        self.sampled = {}  # by position; only the latest


class ToyModel:
    """Does what the core does, in the same order: changes, then stores, then reads.

    Sliding and recurrent layers hold digests of the whole past. Where those, and the history kept
    for the penalties, agree with the full pages they leave the text alone, so that `solo` stands
    for every kind of model.
    """

    def __init__(self, sliding_window=0, is_recurrent=False):
        self._window, self._is_recurrent = sliding_window, is_recurrent
        self._full, self._sliding, self._states = (
            _Cache(),
            _Cache(),
            defaultdict(lambda: [-1] * STATE_CELLS),
        )
        self.sequences = {}

    def _apply_changes(self, window):
        for removed in window.removed:
            self.sequences.pop(removed, None)
        before = None
        for new in window.added:
            assert new.id not in self.sequences
            self.sequences[new.id] = before = _Sequence(new, before)
        for edit in window.edits:
            table = self.sequences[edit.sequence].tables[edit.pool]
            assert edit.first <= len(table)
            table[edit.first : edit.first + len(edit.entries)] = edit.entries
        for copy in window.copies:
            assert copy.source != copy.target
            assert min(copy.source, copy.target) >= 0
            if copy.pool is Pool.STATES:
                self._states[copy.target] = self._states[copy.source]
            else:
                cache = self._full if copy.pool is Pool.PAGES else self._sliding
                cache.copy(copy.source, copy.target)

    def _transfer(self, window):
        """Returns the exported entries. All of an entry is in its first part."""
        caches = {Pool.PAGES: self._full.pages, Pool.SLIDING_PAGES: self._sliding.pages}
        caches[Pool.STATES] = self._states
        for one in window.imports:
            caches[one.pool][one.entry] = array("q", one.parts[0]).tolist()
        return [caches[e.pool][e.entry] for e in window.exports]

    def _check(self, window):
        """Refuses what the core's SequenceTable refuses. One such window stops an engine."""
        for span in window.spans:
            sequence, end = self.sequences[span.sequence], pages_for(span.position + span.rows)
            assert 0 <= span.drafts < min(span.rows, STATE_CELLS if self._is_recurrent else 99)
            assert end <= len(sequence.pages)
            assert min(sequence.pages[:end]) >= 0
            if self._window:
                first = max(0, span.position + 1 - self._window) // PAGE_TOKENS
                assert min(sequence.sliding_pages[first:end]) >= 0
        if self._is_recurrent:
            states = {self.sequences[span.sequence].states[0] for span in window.spans}
            assert len(states) == len(window.spans)
        rows = [output.row for output in window.outputs]
        assert rows == sorted(rows)
        assert min(rows, default=0) >= 0

    def run(self, window):
        self._apply_changes(window)
        self._check(window)
        exported = [[array("q", values).tobytes()] for values in self._transfer(window)]
        rows = [
            (self.sequences[span.sequence], at)
            for span in window.spans
            for at in range(span.position, span.position + span.rows)
        ]
        inputs = []
        for (owner, at), token in zip(rows, window.tokens, strict=True):
            inputs.append(owner.sampled[at] if token == SAMPLED else token)
            assert at <= len(owner.history)
            owner.history[at : at + 1] = inputs[-1:]
        for embeddings in window.embeddings:
            values = np.frombuffer(embeddings.floats, np.float32).astype(int).tolist()
            inputs[embeddings.first_row : embeddings.first_row + len(values)] = values
        for (owner, at), value in zip(rows, inputs, strict=True):
            self._full.write(owner.pages, at, value)
        faults = self._partial_faults(window, rows) if self._window or self._is_recurrent else []
        for (owner, at), fault in zip(rows, faults, strict=False):
            if fault:
                self._full.write(owner.pages, at, -2)
        result = WindowResult(window.id, lookups=[Lookups(span.rows) for span in window.spans])
        result.exported = exported
        for index, output in enumerate(window.outputs):
            (owner, at), sequence = rows[output.row], self.sequences[output.sequence]
            token = self.sample(sequence, self._full.read(owner.pages, 0, at + 1), output)
            if output.scored < 0:
                sequence.sampled = {output.position: token}
            result.tokens.append(token)
            if sequence.sampling.logprobs is not None:
                result.logprobs[index] = Logprob(-token)
        for span in window.spans:
            if span.wanted_drafts:
                result.drafts[span.sequence] = self._draft(span)
        return result

    def _draft(self, span):
        """As a draft layer that is always right. It spoils the cells that it may write in."""
        sequence, end = self.sequences[span.sequence], span.position + span.rows
        context = self._full.read(sequence.pages, 0, end - span.drafts)
        for _ in range(span.drafts + 1 + span.wanted_drafts):
            context.append(_next_token(context, sequence.sampling.seed, sequence.choice))
        for at in range(end, end + span.wanted_drafts):
            self._full.write(sequence.pages, at, -4)
        wrong = (at for at in range(end - span.drafts, end) if context[at] != sequence.history[at])
        return context[next(wrong, end) + 1 :][: span.wanted_drafts]

    def sample(self, sequence, context, output):
        if context != (history := sequence.history[: output.position]):
            pairs = zip(context, history, strict=True)
            context = [c if c == h or c >= FIRST_IMAGE_VALUE else -3 for c, h in pairs]
        if output.scored >= 0:
            return output.scored + (min(context) < 0)
        return _next_token(context, sequence.sampling.seed, sequence.choice)

    def _partial_faults(self, window, rows):
        digests = {}
        for owner, at in dict(rows).items():
            digests[owner] = chain = [0]
            for value in self._full.read(owner.pages, 0, at + 1):
                chain.append(hash((chain[-1], value)))
        for owner, at in rows if self._window else ():
            self._sliding.write(owner.sliding_pages, at, digests[owner][at + 1])
        faults = []
        for span in window.spans:
            owner, end = self.sequences[span.sequence], span.position + span.rows
            chain, has_state = digests[owner], True
            if self._is_recurrent:
                has_state = (
                    not span.position or chain[span.position] in self._states[owner.states[0]]
                )
                reached = chain[end - span.drafts : end + 1] if has_state else []
                self._states[owner.states[0]] = (reached + [-1] * STATE_CELLS)[:STATE_CELLS]
            for at in range(span.position, end):
                start = max(0, at - self._window + 1)
                seen = (
                    self._sliding.read(owner.sliding_pages, start, at + 1) if self._window else []
                )
                faults.append(not has_state or seen != chain[start + 1 : at + 2])
        return faults


def words(count, seed=0):
    return random.Random(seed).choices(range(1, 50), k=count)

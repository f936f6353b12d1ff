"""A model with no weights. Its next token depends on every cached row, so a wrong page shows."""

import random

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


class ToyModel:
    """Does what the core does, in the same order: copies, then stores, then reads."""

    def __init__(self):
        self._pages = {}

    def run(self, plan):
        for source, target in plan.page_copies:
            self._pages[target] = list(self._pages[source])
        owners = []
        for sequence, start, rows, _ in plan.spans:
            for at in range(start, start + rows):
                page = self._pages.setdefault(sequence.pages[at // PAGE_TOKENS], [-1] * PAGE_TOKENS)
                page[at % PAGE_TOKENS] = sequence.tokens[at]
                owners.append((sequence, at))
        results = []
        for sequence, row, position, is_scored in plan.draws:
            owner, at = owners[row]
            pages = owner.pages[: at // PAGE_TOKENS + 1]
            context = [token for page in pages for token in self._pages[page]][: at + 1]
            assert context == sequence.tokens[:position]
            drawn = _next_token(context, sequence.sampling.seed, sequence.choice)
            results.append(sequence.tokens[position] if is_scored else drawn)
        return results


def words(count, seed=0):
    return random.Random(seed).choices(range(1, 50), k=count)

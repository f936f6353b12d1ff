"""Every feature of the scheduler at once, under random load, over the toy model."""

import random
from collections import Counter
from itertools import product

import pytest

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.sequence import PromptTile
from tests.support.rig import Rig
from tests.support.toy import encode, solo, words

LAYOUTS = [(1, 1, 1), (4, 1, 1), (4, 2, 2), (6, 3, 2), (8, 4, 4), (4, 1, 3), (4, 2, 1)]
TILE_TOKENS = 12


class Load:
    """Stands for all that surrounds a scheduler: clients, grammars, the encoder and drafts."""

    def __init__(self, seed, window, recurrent):
        self.rng = rng = random.Random(seed)
        config = SchedulerConfig(*rng.choice(LAYOUTS), window_tokens=rng.choice([1, 7, 16, 64]))
        guesser = self if not recurrent and rng.random() < 0.5 else None
        self.rig = Rig(config, rng.choice([9, 10, 14, 24, 200]), window, recurrent, guesser)
        self.rig.is_late = self.is_late
        self.expected = {}
        self.histories = [[]]

    def guess(self, decoders, room):
        if self.rig.flying and self.rng.random() < 0.1:
            return None
        drafts = {}
        for s in decoders:
            truth = self.expected[s][len(self.rig.reported[s]) :] + [1] * 20
            guesses = truth[: room(s, self.rng.choice([0, 1, 3, 20]))]
            drafts[s] = tuple(token if self.rng.random() < 0.9 else 7 for token in guesses)
        return drafts

    def is_late(self, draw):
        sequence = draw.sequence
        may_be = sequence.sampling.grammar and not draw.is_scored
        return may_be and draw.position > sequence.mask_at and self.rng.random() < 0.2

    def arrive(self, request):
        rng, rig = self.rng, self.rig
        start = words(rng.randint(0, 90), rng.randrange(3))
        if rng.random() < 0.3:  # a further turn
            start = rng.choice(self.histories)[:90]
        prompt = start + words(rng.randint(1, 5), rng.random())
        seen, tiles = list(prompt), []
        for at in (3, 30) if len(prompt) > 42 and rng.random() < 0.3 else ():
            pixels = bytes([rng.randrange(2)])
            tiles.append(PromptTile(at, at + TILE_TOKENS, ("", pixels)))
            seen[at : at + TILE_TOKENS] = encode(pixels, TILE_TOKENS)[:, 0].astype(int).tolist()
        tokens, position = rng.randint(1, 48), rng.choice([1, *[len(prompt)] * 4])
        options = {"position": position, "eos": True, "grammar": rng.choice(["", "", "g"])}
        options["owner"] = rng.choice("aab")
        for choice in range(rng.choice([1, 1, 3])):
            spare = rng.random() < 0.2
            slots = enumerate(rig.scheduler.slots)
            if free := [n for n, slot in slots if not slot.busy or (slot.spare and not spare)]:
                placed = (prompt, tokens, rng.choice(free), request, choice)
                sequence = rig.add(*placed, spare=spare, tiles=tuple(tiles), **options)
                reply = solo(seen, tokens, 0, choice, eos=True)
                self.expected[sequence] = prompt[position:] + reply
                self.histories.append(prompt + reply)

    def step(self):
        rng, rig = self.rng, self.rig
        for sequence in rig.scheduler.sequences:
            if sequence.waits_for_mask and rng.random() < 0.5:
                sequence.mask_at = len(sequence.tokens)
            for tile in sequence.tiles:
                if rng.random() < 0.3:
                    rig.encoded[tile.key] = encode(tile.key[1], TILE_TOKENS)
        if rng.random() < 0.1:
            rig.encoded.clear()
        rig.step()

    def run(self):
        rng, rig = self.rng, self.rig
        for number in range(20):
            self.arrive(f"r{number}")
            for _ in range(rng.randrange(20)):
                self.step()
                if rig.scheduler.sequences and rng.random() < 0.02:
                    rig.scheduler.end(rng.choice(rig.scheduler.sequences), "cancelled")
        for _ in range(20_000):
            if rig.scheduler.sequences:
                self.step()
        assert not rig.scheduler.sequences
        rig.finish()
        for sequence, tokens in self.expected.items():
            got = rig.reported[sequence]
            assert got == (
                tokens[: len(got)] if sequence.finish in ("cancelled", "yielded") else tokens
            )
        most = rig.scheduler.config.window_tokens
        assert all(plan.prompt_rows + plan.draft_rows <= most for plan in rig.plans)
        return Counter(
            preempted=rig.memory.preemptions,
            cached=sum(s.cached_tokens for s in self.expected),
            accepted=sum(s.accepted for s in self.expected),
            late=sum(s.late_masks for s in self.expected),
        )


@pytest.mark.parametrize(("window", "recurrent"), list(product([0, 5, 33], [False, True])))
def test_every_sequence_gets_its_solo_tokens_under_any_load(request, window, recurrent):
    first, end = (int(n) // 5 for n in request.config.getoption("--seeds").split(":"))
    seen = Counter()
    for seed in range(first, max(end, first + 20)):
        seen += Load(seed, window, recurrent).run()
    assert set(seen) == {"preempted", "cached", "late"} | (set() if recurrent else {"accepted"})

"""Every feature of the scheduler at once, under random load, over the toy model."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest

from bellpull import _core
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.scheduler.image_cache import TileKey
from bellpull_schemas.cards import Vision
from bellpull_schemas.messages import Tile
from tests.support.rig import TILE_TOKENS, Rig
from tests.support.toy import encode, solo, words

LAYOUTS = [(1, 1, 1), (4, 1, 1), (4, 2, 2), (6, 3, 2), (8, 4, 4), (4, 1, 3), (4, 2, 1), (8, 2, 3)]


class Load:
    """Stands for all that surrounds a scheduler: clients, grammars, the encoder and drafts."""

    def __init__(self, seed, window, recurrent):
        self.rng = rng = random.Random(seed)
        config = SchedulerConfig(*rng.choice(LAYOUTS), window_tokens=rng.choice([1, 7, 16, 64]))
        is_whole = not recurrent and seed % 2 == 1  # as Gemma's images are
        config = replace(config, whole_rows=TILE_TOKENS * is_whole)
        vision = Vision("filled", 1, TILE_TOKENS, "", "", is_whole=is_whole)
        drafter = self if rng.random() < 0.5 else None
        self.most_drafts = _core.MAX_STATE_DRAFTS if recurrent else 20
        self.rig = Rig(config, rng.choice([9, 10, 14, 24, 200]), window, recurrent, drafter, vision)
        self.rig.is_late = self.is_late
        window_s = rng.choice([0.001, 1.0])  # quick windows are planned ahead
        self.rig.seconds = lambda batch: window_s
        # A grammar or an image stops planning ahead, so some loads have neither.
        self.is_plain = rng.random() < 0.3
        self.expected = {}
        self.histories = [[]]

    def forget(self, sequence):
        pass

    def wanted_drafts(self, sequences, rows):
        return {s: self.rng.choice([1, 20]) for s in sequences if self.rng.random() < 0.3}

    def take_drafts(self, batch, result):
        pass

    def expects_drafts(self, sequences):
        return self.rng.random() < 0.3

    def propose(self, sequences, rows, reserve):
        if self.rig.results and self.rng.random() < 0.1:
            return None
        drafts = {}
        for s in sequences:
            truth = self.expected[s][len(self.rig.reported[s]) :] + [1] * 20
            guesses = truth[: reserve(s, self.rng.choice([0, 1, 3, self.most_drafts]))]
            drafts[s] = tuple(token if self.rng.random() < 0.9 else 7 for token in guesses)
        return drafts

    def is_late(self, sequence, output):
        may_be = sequence.submit.sampling.grammar and output.scored < 0
        has_come = output.position <= self.rig.mask_at.get(sequence, -1)
        return may_be and not has_come and self.rng.random() < 0.2

    def arrive(self, request):
        rng, rig = self.rng, self.rig
        start = words(rng.randint(0, 90), rng.randrange(3))
        if rng.random() < 0.3:  # a further turn
            start = rng.choice(self.histories)[:90]
        prompt = start + words(rng.randint(1, 5), rng.random())
        seen, tiles = list(prompt), []
        has_images = not self.is_plain and len(prompt) > 42 and rng.random() < 0.3
        for at in (3, 30) if has_images else ():
            pixels = bytes([rng.randrange(2)])
            tiles.append(Tile(at, pixels, 1, TILE_TOKENS))
            seen[at : at + TILE_TOKENS] = encode(pixels, TILE_TOKENS)[:, 0].astype(int).tolist()
        tokens, position = rng.randint(1, 48), rng.choice([1, *[len(prompt)] * 4])
        grammar = "" if self.is_plain else rng.choice(["", "", "g"])
        options = {"position": position, "eos": True, "grammar": grammar}
        options["owner"] = rng.choice("aab")
        for choice in range(rng.choice([1, 1, 3])):
            spare = rng.random() < 0.2
            slots = enumerate(rig.scheduler.slots.all)
            if free := [n for n, slot in slots if not slot.busy or (slot.spare and not spare)]:
                placed = (prompt, tokens, rng.choice(free), request, choice)
                sequence = rig.add(*placed, spare=spare, images=tiles, **options)
                reply = solo(seen, tokens, 0, choice, eos=True)
                self.expected[sequence] = prompt[position:] + reply
                self.histories.append(prompt + reply)

    def step(self):
        rng, rig = self.rng, self.rig
        for sequence in rig.scheduler.sequences:
            if rig.mask_waits.is_waiting(sequence) and rng.random() < 0.5:
                rig.give_mask(sequence)
            for tile in sequence.submit.images:
                if rng.random() < 0.3:
                    key = TileKey("", tile.digest, 1, TILE_TOKENS)
                    rig.images.rows[key] = encode(tile.digest, TILE_TOKENS)
        if rng.random() < 0.1:
            rig.images.rows.clear()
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
        rig.complete([1], 1)  # its window tells the model of the last that ended
        assert len(rig.model.sequences) == 1
        config = rig.scheduler.config
        for batch in rig.batches if config.whole_rows else ():
            for sequence, span in zip(batch.sequences, batch.window.spans, strict=True):
                end = span.position + span.rows
                assert not any(tile.position < end < tile.end for tile in sequence.submit.images)
        most = max(config.window_tokens, config.whole_rows)
        assert all(batch.prefill_rows + batch.draft_rows <= most for batch in rig.batches)
        return Counter(
            preempted=rig.kv_cache.preemptions,
            cached=sum(s.kv.cached_tokens for s in self.expected),
            accepted=rig.accepted,
            late=rig.late_masks,
            ahead=sum(batch.is_ahead for batch in rig.batches),
        )


@pytest.mark.parametrize(("window", "recurrent"), list(product([0, 5, 33], [False, True])))
def test_every_sequence_gets_its_solo_tokens_under_any_load(request, window, recurrent):
    first, end = (int(n) // 5 for n in request.config.getoption("--seeds").split(":"))
    seen = Counter()
    for seed in range(first, max(end, first + 20)):
        seen += Load(seed, window, recurrent).run()
    assert set(seen) == {"preempted", "cached", "late", "ahead", "accepted"}

"""The size of the expert cache, and what other sizes would have given."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from bellpull import _core
from bellpull.engine.loading.devices import MIB
from bellpull.engine.loading.stages import StageLayout
from bellpull.errors import SetupError
from bellpull_schemas.reports import CacheSize

REMEMBERED_WINDOWS = 512
TRIED_SHARES = (1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)


@dataclass
class Experts:
    layers: list[int]  # the numbers of those that have experts; the others are dense
    per_layer: int
    used: int  # by each row, in each layer
    slot_bytes: int  # of the largest expert
    stages: list[StageLayout]
    slots: int = 0  # experts that the cache holds
    # The `expert_demand` of the latest windows.
    demands: deque[bytes] = field(default_factory=lambda: deque(maxlen=REMEMBERED_WINDOWS))

    @property
    def count(self) -> int:
        return len(self.layers) * self.per_layer

    @property
    def least_slots(self) -> int:
        """One for each stage that has experts."""
        return sum(bool(self.layers_of(stage)) for stage in self.stages)

    def layers_of(self, stage: StageLayout) -> range:
        """Its places in `layers`."""
        return range(bisect_left(self.layers, stage.first), bisect_left(self.layers, stage.end))

    def mib_for(self, slots: int) -> int:
        return -(-slots * self.slot_bytes // MIB)

    def limit_to(self, mib: int | None) -> None:
        self.slots = self.count if mib is None else min(self.count, mib * MIB // self.slot_bytes)
        if self.slots < self.least_slots:
            raise SetupError(
                f"--moe-cache-mib is {mib}, but each stage must hold one expert of "
                f"{self.slot_bytes / MIB:.2f} MiB; use at least {self.mib_for(self.least_slots)}"
            )

    def stage_slots(self, slots: int) -> list[int]:
        """By stage, for a cache of this size. 0 means that the stage holds all its experts."""
        if slots == self.count:
            return [0] * len(self.stages)
        # A stage with experts gets one slot, and a share of the rest by its number of MoE layers.
        rest, layers = slots - self.least_slots, len(self.layers)
        return [
            bool(own) + rest * own.stop // layers - rest * own.start // layers
            for own in map(self.layers_of, self.stages)
        ]

    def what_if(self, demands: list[bytes]) -> list[CacheSize]:
        """Replays these windows through caches of other sizes. The first quarter is a warm-up."""
        shape = (-1, len(self.layers), self.per_layer)
        trace = np.frombuffer(b"".join(demands), np.int16).reshape(shape)
        if not (trace[len(trace) // 4 :] > 0).any():
            return []
        tried = {max(self.least_slots, round(share * self.count)) for share in TRIED_SHARES}
        sizes = []
        for slots in sorted({*tried, self.slots}):
            rate = 0.0
            for stage, own in zip(self.stages, self.stage_slots(slots), strict=True):
                layers = self.layers_of(stage)
                part = np.ascontiguousarray(trace[:, layers.start : layers.stop])
                hits = _core.replay(part, own, self.used, len(trace) // 4)[0] if own else 1.0
                rate += hits * len(layers) / len(self.layers)
            sizes.append(CacheSize(self.mib_for(slots), slots, round(rate, 4)))
        return sizes

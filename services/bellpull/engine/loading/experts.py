"""The size of the expert cache, and what other sizes would have given."""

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
    layers: int
    per_layer: int
    used: int  # by each row, in each layer
    slot_bytes: int  # of the largest expert
    stages: list[StageLayout]
    slots: int = 0  # experts that the cache holds
    # The `expert_demand` of the latest windows.
    demands: deque[bytes] = field(default_factory=lambda: deque(maxlen=REMEMBERED_WINDOWS))

    @property
    def count(self) -> int:
        return self.layers * self.per_layer

    def mib_for(self, slots: int) -> int:
        return -(-slots * self.slot_bytes // MIB)

    def limit_to(self, mib: int | None) -> None:
        self.slots = self.count if mib is None else min(self.count, mib * MIB // self.slot_bytes)
        if self.slots < len(self.stages):
            raise SetupError(
                f"--moe-cache-mib is {mib}, but each stage must hold one expert of "
                f"{self.slot_bytes / MIB:.2f} MiB; use at least {self.mib_for(len(self.stages))}"
            )

    def stage_slots(self, slots: int) -> list[int]:
        """By stage, for a cache of this size. 0 means that the stage holds all its experts."""
        if slots == self.count:
            return [0] * len(self.stages)
        # Each stage gets one slot, and a share of the rest by its number of layers.
        rest, layers = slots - len(self.stages), self.layers
        return [1 + rest * s.end // layers - rest * s.first // layers for s in self.stages]

    def what_if(self, demands: list[bytes]) -> list[CacheSize]:
        """Replays these windows through caches of other sizes. The first quarter is a warm-up."""
        trace = np.frombuffer(b"".join(demands), np.int16).reshape(-1, self.layers, self.per_layer)
        if not (trace[len(trace) // 4 :] > 0).any():
            return []
        tried = {max(len(self.stages), round(share * self.count)) for share in TRIED_SHARES}
        sizes = []
        for slots in sorted({*tried, self.slots}):
            rate = 0.0
            for stage, own in zip(self.stages, self.stage_slots(slots), strict=True):
                part = np.ascontiguousarray(trace[:, stage.first : stage.end])
                hits = _core.replay(part, own, self.used, len(trace) // 4) if own else 1.0
                rate += hits * (stage.end - stage.first) / self.layers
            sizes.append(CacheSize(self.mib_for(slots), slots, round(rate, 4)))
        return sizes

"""The sizes that an engine's scheduler works within."""

from dataclasses import dataclass

MOST_DRAFTS = 32  # for one sequence in one window


@dataclass(frozen=True)
class SchedulerConfig:
    slots: int
    groups: int = 1
    stages: int = 1
    window_tokens: int = 256  # prefill and draft rows in a window; decode rows come on top
    regroup: bool = True  # whether sequences may move between groups, to even them out
    overhead_rows: float = 0.0  # reading the weights takes as long as so many rows; 0 if unknown
    is_remote: bool = False  # whether any stage is in another process
    chooses_groups: bool = False  # whether `groups` is only the number to begin with
    is_encoder: bool = False  # it takes whole texts, and keeps no KV cache
    whole_rows: int = 0  # an image that must not be cut may make a chunk of so many rows
    adapters: tuple[str, ...] = ()  # their digests, in the order of the core's numbers for them

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
KERNEL_VERSION: int

def instruction_sets() -> list[str]: ...
def replay(demands: NDArray[np.int16], slots: int, experts_used: int, skipped: int) -> float: ...

class TensorType(enum.Enum):
    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q5_0 = 6
    Q8_0 = 8
    Q4_K = 12
    Q6_K = 14
    BF16 = 30

class TensorSource:
    def __init__(
        self,
        path: str,
        offset: int,
        type: TensorType,
        rows: int,
        columns: int,
        held_as: TensorType,
        paired_rows: int,
    ) -> None: ...

class AttentionSpec:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float,
        rope_frequencies: Sequence[float],
    ) -> None: ...

class LayerSpec:
    def __init__(
        self,
        attention: AttentionSpec,
        attention_norm: NDArray[np.float32],
        mlp_norm: NDArray[np.float32],
        projections: Sequence[TensorSource],
        mlps: Sequence[Sequence[TensorSource]],
        router: TensorSource | None,
        experts_used: int,
    ) -> None: ...

class ModelSpec:
    def __init__(
        self,
        norm_epsilon: float,
        embedding: TensorSource,
        layers: Sequence[LayerSpec],
        final_norm: NDArray[np.float32],
        head: TensorSource | None,
        embedding_scale: float,
    ) -> None: ...

class Sampling:
    def __init__(
        self,
        seed: int = 0,
        choice: int = 0,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        logit_bias: Sequence[tuple[int, float]] = (),
        logprobs: int = -1,
    ) -> None: ...

class Fetch:
    experts: int
    rung: int
    answered: int
    finished: int

class Stamps:
    rung: int
    free: int
    answered: int
    received: int
    finished: int
    cpu: int
    fetches: list[Fetch]

class Window:
    keep_logits: bool
    page_copies: list[tuple[int, int]]
    error: str
    rows: int
    stamps: list[Stamps]
    demands: bytes
    def lookups(self, span: int, /) -> tuple[int, int, int]: ...
    def add_span(self, tokens: Sequence[int], position: int, pages: Sequence[int]) -> None: ...
    def add_draw(
        self,
        row: int,
        position: int,
        sampling: Sampling,
        given: int = -1,
        recent: Sequence[int] = (),
        generated: Sequence[int] = (),
    ) -> None: ...
    def token(self, draw: int, /) -> int: ...
    def logprob(self, draw: int, /) -> float: ...
    def top(self, draw: int, /) -> list[tuple[int, float]]: ...
    def logits(self, draw: int, /) -> bytes: ...

class Loading:
    weights: int
    def cancel(self) -> None: ...

class Pace:
    def set(self, window_ns: int, row_ns: int = 0, handoff_ns: int = 0) -> None: ...

class StagePlan:
    @staticmethod
    def cpu(
        spec: ModelSpec,
        first: int,
        end: int,
        pages: int,
        expert_slots: int,
        threads: int,
        instruction_set: str,
        cpus: Sequence[int],
        loading: Loading,
    ) -> StagePlan: ...
    @staticmethod
    def paced(pace: Pace, vocabulary: int) -> StagePlan: ...

class Pipeline:
    fd: int
    def __init__(self, stages: Sequence[StagePlan]) -> None: ...
    def wait_ready(self, timeout_s: float) -> bool: ...
    def submit(self, window: Window) -> None: ...
    def collect(self) -> list[Window]: ...
    def close(self) -> None: ...

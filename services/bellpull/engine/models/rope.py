"""The frequencies of rotary position embeddings."""

import math
from typing import Any

import msgspec
import numpy as np

from bellpull.engine.models.spec import Positive, Size, parse_config
from bellpull.engine.weights.checkpoint import Checkpoint
from bellpull.errors import SetupError


class Rope(msgspec.Struct):
    rope_theta: Positive = 10000.0
    rope_type: str = "default"
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size = 8192
    partial_rotary_factor: Positive = 1.0


def rope_of(checkpoint: Checkpoint, config: dict[str, Any]) -> Rope:
    """Older configurations have `rope_scaling` and `type`, and keep the base outside."""
    inner = config.get("rope_parameters") or config.get("rope_scaling") or {}
    inner = parse_config(checkpoint, {"rope": inner}, dict[str, dict[str, Any]])["rope"]
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = parse_config(checkpoint, {**outer, "rope_type": inner.get("type"), **inner}, Rope)
    if rope.rope_type not in ("default", "none", "linear", "llama3"):
        raise SetupError(f"{checkpoint.path} uses {rope.rope_type!r} RoPE, which is not supported")
    if rope.partial_rotary_factor != 1:
        raise SetupError(f"{checkpoint.path} uses partial RoPE, which is not supported")
    return rope


def frequencies(rope: Rope, head_size: int) -> list[float]:
    plain = rope.rope_theta ** (-np.arange(0, head_size, 2) / head_size)
    kept = np.ones_like(plain)  # the share of each frequency that is not slowed down
    if rope.rope_type == "linear":
        kept *= 0
    elif rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return [float(f) for f in plain * (kept + (1 - kept) / rope.factor)]

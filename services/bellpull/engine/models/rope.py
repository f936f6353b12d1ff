"""The frequencies of rotary position embeddings."""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from bellpull.engine.models.program import Rope
from bellpull.engine.models.reader import CheckpointReader, HeadSize, Positive, Size

DIVISORS = ("", "rope_freqs")  # how GGUF stores Llama 3's scaling, and Gemma 4's


class RopeConfig(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    rope_type: Literal["default", "none", "linear", "llama3", "yarn", "proportional"] = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Size = 8192
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    rotary_dim: HeadSize | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None


def rope_config(
    reader: CheckpointReader, layer_type: str = "full_attention", **defaults: Any
) -> RopeConfig:
    """Older configurations have `rope_scaling` and `type`, and keep the base outside."""
    raw = reader.raw
    inner = reader.section(raw, "rope_parameters") or reader.section(raw, "rope_scaling")
    outer = {key: raw.get(key) for key in ("rope_theta", "partial_rotary_factor", "rotary_dim")}
    defaults.setdefault("original_max_position_embeddings", raw.get("max_position_embeddings"))
    if layer_type in inner:
        inner, outer = reader.section(inner, layer_type), {}
    elif layer_type == "sliding_attention":
        inner, outer = {}, {"rope_theta": raw.get("rope_local_base_freq")}
    given = {**outer, "rope_type": inner.get("type"), **inner}
    return reader.parse(defaults | {k: v for k, v in given.items() if v is not None}, RopeConfig)


def _yarn_kept(c: RopeConfig, size: int) -> NDArray[np.float64]:
    def pair_that_turns(times: float) -> float:
        slowness = c.original_max_position_embeddings / (times * 2 * math.pi)
        return size / 2 * math.log(slowness, c.rope_theta)

    low, high = pair_that_turns(c.beta_fast), pair_that_turns(c.beta_slow)
    if c.truncate:
        low, high = math.floor(low), math.ceil(high)
    low = max(low, 0)
    return np.interp(np.arange(size // 2), [low, max(min(high, size - 1), low + 1e-3)], [1, 0])


def _yarn_scale(c: RopeConfig) -> float:
    def grown(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(c.factor, 1))

    if c.mscale and c.mscale_all_dim:
        return c.attention_factor or grown(c.mscale) / grown(c.mscale_all_dim)
    return c.attention_factor or grown(1)


def make_rope(c: RopeConfig, head_size: int) -> Rope:
    turning = min(head_size, c.rotary_dim or int(head_size * c.partial_rotary_factor))
    size = head_size if c.rope_type == "proportional" else turning
    plain = c.rope_theta ** (-2 * np.arange(size // 2) / size)
    plain[turning // 2 :] = 0
    kept = np.ones_like(plain)  # the share of each frequency that is not slowed down
    if c.rope_type in ("linear", "proportional"):
        kept *= 0
    elif c.rope_type == "llama3":
        turns = c.original_max_position_embeddings * plain / (2 * math.pi)
        kept = np.interp(turns, [c.low_freq_factor, c.high_freq_factor], [0, 1])
    elif c.rope_type == "yarn":
        kept = _yarn_kept(c, size)
    frequencies = plain * (kept + (1 - kept) / c.factor)
    return Rope(frequencies.tolist(), _yarn_scale(c) if c.rope_type == "yarn" else 1.0)


def read_rope(reader: CheckpointReader, head_size: int, **defaults: Any) -> Rope:
    """The RoPE of the layers with full attention."""
    rope = make_rope(rope_config(reader, **defaults), head_size)
    if reader.is_gguf and reader.has(DIVISORS):
        divisors = reader.take(DIVISORS, len(rope.frequencies)).floats()
        return rope._replace(frequencies=(rope.frequencies / divisors).tolist())
    return rope

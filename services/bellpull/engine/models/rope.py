"""The frequencies of rotary position embeddings."""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from bellpull.engine.models.parts import Rope
from bellpull.engine.models.reader import CheckpointReader, Count, HeadSize, Positive, Size

DIVISORS = ("", "rope_freqs")  # how GGUF stores Llama 3's scaling, and Gemma 4's
LONG_AND_SHORT = (("", "rope_factors_long"), ("", "rope_factors_short"))
NotNegative = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
RopeType = Literal["default", "none", "linear", "llama3", "yarn", "proportional", "longrope", "su"]
GGUF_KEYS = {
    "mrope_section": "rope.dimension_sections",
    "yarn_log_multiplier": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}


class RopeConfig(msgspec.Struct):
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)] = 10000.0
    rope_type: RopeType = "default"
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
    mscale: NotNegative | None = None
    mscale_all_dim: NotNegative | None = None
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []
    mrope_section: list[Count] = []  # how many frequencies go with time, height and width
    llama_4_scaling_beta: NotNegative = 0.0

    def yarn_growth(self, weight: float | None) -> float:
        return 1 + 0.1 * (weight or 0) * math.log(max(self.factor, 1))


def rope_config(
    reader: CheckpointReader, layer_type: str = "full_attention", **defaults: Any
) -> RopeConfig:
    """Older configurations have `rope_scaling` and `type`, and keep the base outside."""
    raw = reader.raw
    inner = reader.section(raw, "rope_parameters") or reader.section(raw, "rope_scaling")
    outer = {
        key: raw.get(key)
        for key in ("rope_theta", "partial_rotary_factor", "rotary_dim", *GGUF_KEYS)
    }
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
    if c.mscale and c.mscale_all_dim:
        return c.attention_factor or c.yarn_growth(c.mscale) / c.yarn_growth(c.mscale_all_dim)
    return c.attention_factor or c.yarn_growth(1)


def _interleaved_axes(sections: list[int], pairs: int) -> tuple[int, ...]:
    """The three axes take turns, and time takes what the other two leave."""
    if len(sections) < 3:
        return ()
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))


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
    scale = _yarn_scale(c) if c.rope_type == "yarn" else 1.0
    return Rope(frequencies.tolist(), scale, _interleaved_axes(c.mrope_section, len(plain)))


def _long_rope(reader: CheckpointReader, c: RopeConfig, head_size: int) -> Rope:
    """transformers picks the factors by a batch's longest sequence. Here the context picks them."""
    plain = np.array(make_rope(c, head_size).frequencies)
    long, short = c.long_factor, c.short_factor
    if reader.is_gguf:
        long, short = (reader.take(name, len(plain)).floats().tolist() for name in LONG_AND_SHORT)
    if not len(long) == len(short) == len(plain):
        raise reader.unusable(f"longrope needs {len(plain)} long factors, and as many short ones")
    original = max(2, c.original_max_position_embeddings)
    stretch = c.factor if c.factor > 1 else int(reader.raw["max_position_embeddings"]) / original
    scale = c.attention_factor or math.sqrt(1 + math.log(max(stretch, 1), original))
    return Rope((plain / long).tolist(), scale, (), tuple((plain / short).tolist()), original)


def read_rope(reader: CheckpointReader, head_size: int, **defaults: Any) -> Rope:
    """The RoPE of the layers with full attention."""
    c = rope_config(reader, **defaults)
    has_factors = reader.has(LONG_AND_SHORT[0]) if reader.is_gguf else c.long_factor
    if has_factors or c.rope_type in ("longrope", "su"):  # early Phi-3 calls it "yarn"
        return _long_rope(reader, c, head_size)
    rope = make_rope(c, head_size)
    if reader.is_gguf and reader.has(DIVISORS):
        divisors = reader.take(DIVISORS, len(rope.frequencies)).floats()
        return rope._replace(frequencies=(rope.frequencies / divisors).tolist())
    return rope

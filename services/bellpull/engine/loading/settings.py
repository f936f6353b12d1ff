"""An engine's settings, as its flags give them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineSettings:
    model: str
    alias: str | None = None
    slots: int | None = None
    groups: int | None = None
    layer_split: str | None = None
    regroup: bool = True
    context: int | None = None
    kv_tokens: int | None = None
    cache_type: str = "f16"
    window_tokens: int = 256
    threads: int | None = None
    device: str = "auto"
    cpu_moe: bool = False
    quantize: str | None = None
    kernels: str | None = None
    moe_cache_mib: int | None = None
    draft_model: str | None = None
    most_drafts: int = 0

"""A stage's flags. All else, such as its layers and its cache, its engine tells it."""

from dataclasses import dataclass

from bellpull.engine.loading.settings import EngineSettings, Kernels, PoolingMode, Quantize
from bellpull.flags import flag, flag_of


@dataclass(frozen=True)
class StageSettings:
    help_panel = "Stage"

    model: str = flag_of(EngineSettings, "model")
    quantize: Quantize | None = flag_of(EngineSettings, "quantize")
    lora: list[str] | None = flag_of(EngineSettings, "lora")
    pooling: PoolingMode | None = flag_of(EngineSettings, "pooling")
    device: str = flag(
        "auto", "--device -dev", "The devices to offer: auto, cpu, cuda, or a list (cuda:0,cpu)."
    )
    threads: int = flag_of(EngineSettings, "threads")
    kernels: Kernels | None = flag_of(EngineSettings, "kernels")

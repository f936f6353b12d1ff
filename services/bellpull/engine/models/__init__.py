"""The model families. Each is one file, and one line here."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bellpull.engine.loading.settings import PoolingMode
from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.loading.weights.pooling import read_pooling
from bellpull.engine.loading.weights.quantisation import check_quantisation
from bellpull.engine.models import (
    bert,
    deepseek,
    gemma3,
    gemma4,
    glm4,
    gpt_oss,
    granite,
    llama,
    ministral3,
    phi3,
    qwen,
    qwen3_5,
    qwen3_next,
    qwen3_vl,
    qwen4,
    smollm3,
    smolvlm,
)
from bellpull.engine.models.graph import ModelGraph
from bellpull.errors import SetupError

# By a folder's `model_type` or a GGUF file's `general.architecture`.
_NAMES: dict[Callable[[Checkpoint], ModelGraph], str] = {
    bert.describe: "bert roberta xlm-roberta camembert",
    deepseek.describe: "deepseek2 deepseek_v3 kimi_k2 glm4_moe_lite",
    gemma3.describe: "gemma3 gemma3_text",
    gemma4.describe: "gemma4 gemma4_text gemma4_unified gemma4_unified_text",
    glm4.describe: "glm4moe glm4_moe",
    gpt_oss.describe: "gpt-oss gpt_oss",
    granite.describe: "granite granitemoe",
    llama.describe: "llama mistral ministral mixtral",
    ministral3.describe: "mistral3 ministral3",
    phi3.describe: "phi3",
    qwen.describe: "qwen2 qwen3 qwen3moe qwen3_moe",
    qwen3_5.describe: "qwen35 qwen35moe qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
    qwen3_next.describe: "qwen3next qwen3_next",
    qwen3_vl.describe: "qwen3vl qwen3vlmoe qwen3_vl qwen3_vl_moe",
    qwen4.describe: "qwen4exp qwen4_exp qwen4_exp_text",
    smollm3.describe: "smollm3",
    smolvlm.describe: "idefics3 smolvlm",
}
FAMILIES = {name: family for family, names in _NAMES.items() for name in names.split()}


def _check_family(model: object, architecture: str) -> None:
    if architecture not in FAMILIES:
        raise SetupError(
            f"{model} has the architecture {architecture!r}, which is not "
            f"supported; choose a model of: {', '.join(FAMILIES)}"
        )


def check_config(model: object, config: dict[str, Any]) -> None:
    """Refuses what a folder's config.json alone shows to be unsupported."""
    _check_family(model, str(config.get("model_type")))
    check_quantisation(model, config)
    check_quantisation(model, config.get("text_config"))


def describe(checkpoint: Checkpoint, pooling: PoolingMode | None = None) -> ModelGraph:
    """`pooling` is in place of the model's own."""
    if checkpoint.format == "gguf":
        _check_family(checkpoint.path, checkpoint.architecture)
    else:
        check_config(checkpoint.path, checkpoint.config)
    checkpoint = replace(checkpoint, pooling=read_pooling(checkpoint, pooling))
    model = FAMILIES[checkpoint.architecture](checkpoint)
    if model.pooling is None:
        return model
    context = min(model.context, model.pooling.longest or model.context)
    return replace(model, context=context, settings=f"{model.settings}{model.pooling.mode}")

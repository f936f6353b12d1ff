"""The model families. Each is one file, and one line here."""

from collections.abc import Callable

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import gemma3, gemma4, gpt_oss, granite, llama, qwen, qwen3_5, smolvlm
from bellpull.engine.models.program import ModelGraph
from bellpull.errors import SetupError

# By a folder's `model_type` or a GGUF file's `general.architecture`.
_NAMES: dict[Callable[[Checkpoint], ModelGraph], str] = {
    gemma3.describe: "gemma3 gemma3_text",
    gemma4.describe: "gemma4 gemma4_text",
    gpt_oss.describe: "gpt-oss gpt_oss",
    granite.describe: "granite granitemoe",
    llama.describe: "llama mistral mistral3 ministral mixtral",
    qwen.describe: "qwen2 qwen3 qwen3moe qwen3_moe",
    qwen3_5.describe: "qwen35 qwen35moe qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
    smolvlm.describe: "idefics3 smolvlm",
}
FAMILIES = {name: family for family, names in _NAMES.items() for name in names.split()}


def describe(checkpoint: Checkpoint) -> ModelGraph:
    if (family := FAMILIES.get(checkpoint.architecture)) is None:
        raise SetupError(
            f"{checkpoint.path} has the architecture {checkpoint.architecture!r}, which is not "
            f"supported; choose a model of: {', '.join(FAMILIES)}"
        )
    return family(checkpoint)

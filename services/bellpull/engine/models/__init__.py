"""The model families. Each is one file, and one line here."""

from collections.abc import Callable

from bellpull.engine.models import granite_moe, llama
from bellpull.engine.models.spec import Model
from bellpull.engine.weights.checkpoint import Checkpoint
from bellpull.errors import SetupError

FAMILIES: dict[str, Callable[[Checkpoint], Model]] = {
    "granitemoe": granite_moe.describe,
    "llama": llama.describe,
}


def describe(checkpoint: Checkpoint) -> Model:
    if (family := FAMILIES.get(checkpoint.architecture)) is None:
        raise SetupError(
            f"{checkpoint.path} has the architecture {checkpoint.architecture!r}, which is not "
            f"supported; choose a model of: {', '.join(FAMILIES)}"
        )
    return family(checkpoint)

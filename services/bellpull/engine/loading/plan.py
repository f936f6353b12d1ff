"""Works out from a model's headers how it would be loaded. It reads no weights."""

from dataclasses import dataclass
from typing import NamedTuple

from bellpull.engine.loading.capacity import Capacity, fit
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.checkpoint import Checkpoint, Vocabulary
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.engine.loading.weights.locate import locate
from bellpull.engine.models import describe
from bellpull.errors import SetupError


class ModelFiles(NamedTuple):
    """A model whose headers have been read."""

    name: str
    checkpoint: Checkpoint
    weights: Weights

    def vocabulary(self) -> Vocabulary:
        is_gguf = self.checkpoint.format == "gguf"
        return (gguf_vocabulary if is_gguf else folder_vocabulary)(self.checkpoint)


@dataclass(frozen=True)
class LoadPlan:
    model: ModelFiles
    encoder: Weights | None
    draft: ModelFiles | None
    capacity: Capacity


def _open(model: str, quantize: str | None) -> ModelFiles:
    located = locate(model)
    checkpoint = (read_folder if located.path.is_dir() else read_gguf)(located.path)
    return ModelFiles(
        located.name, checkpoint, Weights(describe(checkpoint), quantize or located.quantize)
    )


def plan_loading(settings: EngineSettings) -> LoadPlan:
    try:
        files = _open(settings.model, settings.quantize)
        draft = _open(settings.model_draft, None) if settings.model_draft else None
    except OSError as error:
        raise SetupError(f"cannot read the model: {error}") from None
    model = files.weights.model
    if draft and (model.is_recurrent or draft.weights.model.is_recurrent):
        raise SetupError(
            "a recurrent layer cannot take a wrong draft back; leave --model-draft out"
        )
    encoder = Weights(model.vision.encoder, files.weights.quantize) if model.vision else None
    companions = [weights for weights in (encoder, draft and draft.weights) if weights]
    return LoadPlan(files, encoder, draft, fit(settings, files.weights, companions))

"""Works out from a model's headers how it would be loaded. It reads no weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from bellpull.engine.loading.adapters import Adapters
from bellpull.engine.loading.capacity import Capacity, fit
from bellpull.engine.loading.card import have_same_tokens
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.room import ALONE, Room
from bellpull.engine.loading.settings import EngineSettings, PoolingMode
from bellpull.engine.loading.weights.checkpoint import Checkpoint, Vocabulary
from bellpull.engine.loading.weights.digest import digest_of
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.engine.loading.weights.locate import Found, find
from bellpull.engine.models import describe
from bellpull.errors import SetupError


class Identity(NamedTuple):
    vocabulary: Vocabulary
    suppressed_tokens: frozenset[int]
    digest: str  # of all that the results depend on, but for the devices


class ModelFiles(NamedTuple):
    """A model whose headers have been read."""

    name: str
    checkpoint: Checkpoint
    weights: Weights
    download_bytes: int  # of weights that are still on the hub

    def vocabulary(self) -> Vocabulary:
        is_gguf = self.checkpoint.format == "gguf"
        return (gguf_vocabulary if is_gguf else folder_vocabulary)(self.checkpoint)

    def identity(self, vocabulary: Vocabulary) -> Identity:
        """The first time, it reads all the weights."""
        size = self.weights.model.vocabulary
        suppressed = frozenset(token for token in vocabulary.suppressed_tokens if 0 <= token < size)
        digest = self.weights.digest(digest_of(self.checkpoint.tensors.values()), suppressed)
        return Identity(vocabulary, suppressed, digest)

    def check_unchanged(self) -> None:
        for file in {tensor.file for tensor in self.checkpoint.tensors.values()}:
            file.handle.check_unchanged()


@dataclass(frozen=True)
class LoadPlan:
    model: ModelFiles
    encoder: Weights | None
    draft: ModelFiles | None
    capacity: Capacity

    @property
    def companions(self) -> list[Weights]:
        return _companions(self.encoder, self.draft)

    def vocabulary(self) -> Vocabulary:
        """The model's, once it is known that a draft model has the same tokens."""
        vocabulary = self.model.vocabulary()
        if self.draft and not have_same_tokens(self.draft.vocabulary(), vocabulary):
            raise SetupError(
                f"{self.draft.name} has other tokens than the model that it is to draft for; "
                "give --model-draft a smaller model of the same family"
            )
        return vocabulary


def _companions(encoder: Weights | None, draft: ModelFiles | None) -> list[Weights]:
    return [weights for weights in (encoder, draft and draft.weights) if weights]


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot read the model: {error}") from None


def _open(
    found: Found,
    quantize: str | None,
    pooling: PoolingMode | None = None,
    loras: Sequence[str] = (),
) -> ModelFiles:
    located, download = found
    read = read_folder if located.path.is_dir() else read_gguf
    checkpoint = read(located.path, download.weights if download else None)
    model = describe(checkpoint, pooling)
    adapters = Adapters.read(loras, checkpoint, model)
    weights = Weights(model, quantize or located.quantize, adapters)
    return ModelFiles(located.name, checkpoint, weights, download.size if download else 0)


def _find(settings: EngineSettings) -> list[Found]:
    """The model, and the draft model if there is one."""
    draft = [settings.model_draft] if settings.model_draft else []
    return [find(model) for model in (settings.model, *draft)]


def _plan(settings: EngineSettings, found: list[Found], room: Room) -> LoadPlan:
    files = _open(found[0], settings.quantize, settings.pooling, settings.lora or ())
    draft = _open(found[1], None) if settings.model_draft else None
    model = files.weights.model
    if draft and (model.pooling or draft.weights.model.pooling):
        raise SetupError("only models that generate text have drafts; leave --model-draft out")
    if draft and (model.is_recurrent or draft.weights.model.is_recurrent):
        raise SetupError(
            "a recurrent layer cannot take a wrong draft back; leave --model-draft out"
        )
    encoder = Weights(model.vision.encoder, files.weights.quantize) if model.vision else None
    return LoadPlan(
        files, encoder, draft, fit(settings, files.weights, _companions(encoder, draft), room)
    )


def plan_loading(settings: EngineSettings, room: Room = ALONE) -> LoadPlan:
    """Downloads no weights, so the plan for a model that is still on the hub cannot be loaded."""
    with _explaining_os_errors():
        return _plan(settings, _find(settings), room)


def plan_and_download(settings: EngineSettings, room: Room = ALONE) -> LoadPlan:
    """A plan that can be loaded. All that headers can show is refused before any download."""
    with _explaining_os_errors():
        found = _find(settings)
        plan = _plan(settings, found, room)
        if any(each.download for each in found) and not plan.capacity.problem:
            plan.vocabulary()
            plan = _plan(settings, [each.with_weights() for each in found], room)
    if plan.capacity.problem:
        raise SetupError(plan.capacity.problem)
    return plan


def open_headers(settings: EngineSettings) -> ModelFiles:
    """Downloads no weights, and does not ask whether the model fits."""
    with _explaining_os_errors():
        return _open(find(settings.model), settings.quantize, settings.pooling, settings.lora or ())


def open_and_download(
    model: str, quantize: str | None, pooling: PoolingMode | None, loras: Sequence[str]
) -> ModelFiles:
    """For a stage, which cannot know yet how much of the model it will hold."""
    with _explaining_os_errors():
        found = find(model)
        # What its headers rule out is refused before any download.
        files = _open(found, quantize, pooling, loras)
        return _open(found.with_weights(), quantize, pooling, loras) if found.download else files

"""Works out from a model's headers how it would be loaded. It reads no weights."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import NamedTuple

from bellpull.engine.loading.adapters import Adapters
from bellpull.engine.loading.capacity import Capacity
from bellpull.engine.loading.card import have_same_tokens
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.placement import fit
from bellpull.engine.loading.room import ALONE, Room
from bellpull.engine.loading.settings import EngineSettings, PoolingMode
from bellpull.engine.loading.towers import TowerFiles, open_tower
from bellpull.engine.loading.weights.checkpoint import Checkpoint, Vocabulary, WeightsFile
from bellpull.engine.loading.weights.digest import digest_of
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.engine.loading.weights.hub import Download
from bellpull.engine.loading.weights.locate import Found, find
from bellpull.engine.loading.weights.quantisation import read_quantisation
from bellpull.engine.models import describe
from bellpull.engine.models.draft_file import is_draft_layer, with_draft_layer
from bellpull.errors import SetupError

log = logging.getLogger(__name__)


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
    draft_layer: Checkpoint | None = None  # if that is in a file of its own
    tower: TowerFiles | None = None
    tower_problem: str = ""  # why one that came with the model is left out

    @property
    def shards(self) -> set[WeightsFile]:
        checkpoints = (self.checkpoint, self.draft_layer, self.tower and self.tower.checkpoint)
        return {tensor.file for c in checkpoints if c for tensor in c.tensors.values()}

    def vocabulary(self) -> Vocabulary:
        is_gguf = self.checkpoint.format == "gguf"
        return (gguf_vocabulary if is_gguf else folder_vocabulary)(self.checkpoint)

    def identity(self, vocabulary: Vocabulary) -> Identity:
        """The first time, it reads all the weights."""
        size = self.weights.model.vocabulary
        suppressed = frozenset(token for token in vocabulary.suppressed_tokens if 0 <= token < size)
        # The same bytes mean other weights under other settings.
        settings = read_quantisation(self.checkpoint.path, self.checkpoint.config) or ""
        tensors = digest_of(self.checkpoint.tensors.values())
        digest = self.weights.digest(f"{tensors}{settings}", suppressed)
        return Identity(vocabulary, suppressed, digest)

    def check_unchanged(self) -> None:
        for file in self.shards:
            file.handle.check_unchanged()


@dataclass(frozen=True)
class LoadPlan:
    model: ModelFiles
    draft: ModelFiles | None
    capacity: Capacity

    @property
    def encoder(self) -> Weights | None:
        return self.model.tower.weights if self.model.tower else None

    @property
    def companions(self) -> list[Weights]:
        return _companions(self.model, self.draft)

    def with_encoder(self, digest: str) -> str:
        """The model's digest, with its image encoder's, of which remote stages know nothing."""
        if (tower := self.model.tower) is None:
            return digest
        return blake2b(f"{digest}{tower.digest}".encode(), digest_size=6).hexdigest()

    def vocabulary(self) -> Vocabulary:
        """The model's, once it is known that a draft model has the same tokens."""
        vocabulary = self.model.vocabulary()
        if self.draft and not have_same_tokens(self.draft.vocabulary(), vocabulary):
            raise SetupError(
                f"{self.draft.name} has other tokens than the model that it is to draft for; "
                "give --model-draft a smaller model of the same family"
            )
        return vocabulary


def _companions(model: ModelFiles, draft: ModelFiles | None) -> list[Weights]:
    return [files.weights for files in (model.tower, draft) if files]


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot read the model: {error}") from None


def _read(found: Found) -> Checkpoint:
    read = read_folder if found.located.path.is_dir() else read_gguf
    return read(found.located.path, found.download.weights if found.download else None)


def _open(
    found: Found,
    quantize: str | None,
    pooling: PoolingMode | None = None,
    loras: Sequence[str] = (),
    draft_layer: Checkpoint | None = None,
    drafts: bool = True,  # whether the model's draft layer is used, if it has one
) -> ModelFiles:
    checkpoint, located = _read(found), found.located
    whole = with_draft_layer(checkpoint, draft_layer) if draft_layer else checkpoint
    model = describe(whole, pooling)
    if draft_layer and model.draft_problem:
        raise SetupError(
            f"{draft_layer.path} is not this model's draft layer; leave --model-draft out. "
            f"With it, {model.draft_problem.partition('; ')[0]}"
        )
    model = model if drafts else replace(model, draft=None, draft_problem="")
    weights = Weights(model, quantize or located.quantize, Adapters.read(loras, whole, model))
    size = found.download.size if found.download else 0
    return ModelFiles(located.name, checkpoint, weights, size, draft_layer)


def _with_tower(files: ModelFiles, found: Found, settings: EngineSettings) -> ModelFiles:
    weights = files.weights
    tower, problem = open_tower(settings, files.checkpoint, weights, found.mmproj)
    if tower is None:
        return files._replace(tower_problem=problem)
    if (vision := tower.tower.vision).is_whole:
        model = replace(weights.model, whole_rows=vision.most_tokens)
        weights = Weights(model, weights.quantize, weights.adapters)
    size = found.mmproj.size if isinstance(found.mmproj, Download) else 0
    return files._replace(weights=weights, tower=tower, download_bytes=files.download_bytes + size)


def _find_model(settings: EngineSettings) -> Found:
    return find(settings.model, with_mmproj=settings.mmproj_auto and not settings.mmproj)


def _find(settings: EngineSettings) -> list[Found]:
    """The model, and the draft model if there is one."""
    return [_find_model(settings), *([find(settings.model_draft)] if settings.model_draft else [])]


def _plan(settings: EngineSettings, found: list[Found], room: Room) -> LoadPlan:
    layer = draft = None
    if settings.model_draft and is_draft_layer(given := _read(found[1])):
        layer = given
    elif settings.model_draft:
        draft = _open(found[1], None, drafts=False)
    own = (settings.quantize, settings.pooling, settings.lora or ())
    files = _open(found[0], *own, layer, drafts=bool(settings.draft_max and not draft))
    if draft and (files.weights.model.pooling or draft.weights.model.pooling):
        raise SetupError("only models that generate text have drafts; leave --model-draft out")
    if draft and draft.weights.model.is_recurrent:
        raise SetupError(
            "a model with recurrent layers cannot draft for another; leave --model-draft out, and "
            "its own draft layer or the prompt gives the drafts"
        )
    files = _with_tower(files, found[0], settings)
    capacity = fit(settings, files.weights, _companions(files, draft), room)
    if layer and capacity.config.is_remote:
        raise SetupError(
            f"remote stages do not have {layer.path}; leave --model-draft out, or use a file of "
            "the model that includes its draft layer"
        )
    if capacity.problem and files.tower:
        problem = f"{capacity.problem}. With --no-mmproj, the image encoder is left out"
        capacity = replace(capacity, problem=problem)
    return LoadPlan(files, draft, capacity)


def plan_loading(settings: EngineSettings, room: Room = ALONE) -> LoadPlan:
    """Downloads no weights, so the plan for a model that is still on the hub cannot be loaded."""
    with _explaining_os_errors():
        return _plan(settings, _find(settings), room)


def plan_and_download(settings: EngineSettings, room: Room = ALONE) -> LoadPlan:
    """A plan that can be loaded. All that headers can show is refused before any download."""
    with _explaining_os_errors():
        found = _find(settings)
        plan = _plan(settings, found, room)
        if any(each.is_on_hub for each in found) and not plan.capacity.problem:
            plan.vocabulary()
            problem = plan.model.tower_problem
            if plan.model.tower is None:
                found[0] = found[0]._replace(mmproj=None)
            plan = _plan(settings, [each.with_weights() for each in found], room)
            plan = replace(plan, model=plan.model._replace(tower_problem=problem))
    if plan.capacity.problem:
        raise SetupError(plan.capacity.problem)
    if problem := plan.model.weights.model.draft_problem:
        log.warning("the draft layer of %s is left out: %s", plan.model.name, problem)
    if plan.model.tower_problem:
        log.warning("%s takes only text: %s", plan.model.name, plan.model.tower_problem)
    return plan


def open_headers(settings: EngineSettings) -> ModelFiles:
    """Downloads no weights, and does not ask whether the model fits."""
    with _explaining_os_errors():
        found = _find_model(settings)
        files = _open(found, settings.quantize, settings.pooling, settings.lora or ())
        return _with_tower(files, found, settings)


def open_and_download(
    model: str, quantize: str | None, pooling: PoolingMode | None, loras: Sequence[str]
) -> ModelFiles:
    """For a stage, which cannot know yet how much of the model it will hold."""
    with _explaining_os_errors():
        found = find(model)
        # What its headers rule out is refused before any download.
        files = _open(found, quantize, pooling, loras)
        return _open(found.with_weights(), quantize, pooling, loras) if found.download else files

"""The names that a request may give as its `model`, and which model each name means."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from bellpull.gateway.errors import ApiError, bad_request, quoted
from bellpull.gateway.prompt.model import ServedModel
from bellpull_schemas.hosts import ModelFacts, ModelState, Offer
from bellpull_schemas.messages import Task

MOST_NAMED = 20  # in an error
_DOES = {"generate": "generates text", "embed": "embeds texts", "rerank": "reranks"}
_ROUTES = {"generate": "/v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


@dataclass(frozen=True)
class Listing:
    name: str
    base: str  # the same, but for an adapter
    state: ModelState
    model: ServedModel | None  # once it has been served
    offer: Offer | None  # if a host is heard
    is_listed: bool  # whether lists of models show it
    is_coming: bool  # it is not served, and a request for it should wait
    adapter: str = ""

    @property
    def facts(self) -> ModelFacts | None:
        return self.offer.facts if self.offer else None

    @property
    def task(self) -> Task | None:
        """None while its headers are not read."""
        if self.model:
            return self.model.card.task
        return self.facts.task if self.facts else None

    @property
    def context(self) -> int:
        """What a request may use. Until it is loaded, that is taken to be the model's own."""
        return self.model.longest if self.model else self.facts.context if self.facts else 0

    @property
    def takes_images(self) -> bool:
        if self.model:
            return self.model.card.vision is not None
        return self.facts is not None and self.facts.takes_images

    @property
    def adapters(self) -> Collection[str]:
        if self.model and not self.is_coming:
            return self.model.adapters
        return self.offer.adapters if self.offer else ()


def with_adapters(models: list[Listing]) -> dict[str, Listing]:
    """By name. An adapter is also MODEL:ADAPTER, and only that where its own name is not unique."""
    uses = Counter(name for model in models for name in (model.name, *model.adapters))
    found = {model.name: model for model in models}
    for model in models:
        for adapter in model.adapters:
            full = f"{model.name}:{adapter}"
            own = replace(model, name=adapter if uses[adapter] == 1 else full, adapter=adapter)
            found.setdefault(own.name, own)
            found.setdefault(full, replace(own, name=full, is_listed=False))
    return found


def _names(listings: list[Listing]) -> str:
    names = ", ".join(repr(listing.name) for listing in listings[:MOST_NAMED])
    return names + " and others, which GET /v1/models lists" * (len(listings) > MOST_NAMED)


def choose(
    known: dict[str, Listing], name: str | None, task: Task | None, is_alone: bool
) -> Listing:
    """`known` is not empty. Without a `task`, any model will do, and one that generates is best."""
    # Ollama's clients add a tag.
    if named := known.get(name or "") or known.get((name or "").removesuffix(":latest")):
        if task and named.task and named.task != task:
            advice = f"send it to {_ROUTES[named.task]}, or name a model that {_DOES[task]}"
            message = f"{named.name!r} {_DOES[named.task]}; {advice}"
            raise bad_request(message, "model", "wrong_model_task")
        return named
    usable = [m for m in known.values() if m.is_listed or (m.is_coming and not m.adapter)]
    usable = usable or list(known.values())
    able = [m for m in usable if m.task in (task or "generate", None)] or ([] if task else usable)
    if task and not able:
        message = f"no model here {_DOES[task]}; serve one, with another -m"
        if task == "embed":
            message += ", or a chat model's last token with --pooling last"
        raise ApiError(501, message, "not_supported", "model")
    bases = [listing for listing in able if not listing.adapter]
    # A mistyped name must not pass where it could have meant an adapter, or a model of a folder.
    is_pinned = not any(listing.offer and not listing.offer.is_pinned for listing in able)
    if len(bases) == 1 and (not name or (is_alone and is_pinned and len(able) == 1)):
        return bases[0]
    if not name:
        raise bad_request(
            f"several models are served; set `model` to one of {_names(able)}", "model"
        )
    message = f"the model {quoted(name)} is not served; use one of {_names(able)}"
    raise ApiError(404, message, "model_not_found", "model")

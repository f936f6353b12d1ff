"""Fits LoRA adapters to a model's matrices. Either may be a folder or a GGUF file."""

import re
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from bellpull import _core
from bellpull.engine.loading.weights.checkpoint import Checkpoint, Tensor
from bellpull.engine.loading.weights.digest import digest_of
from bellpull.engine.loading.weights.lora import LoraFile, Term, adapter_name, not_plain, read_lora
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Linear
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import TEXT_PREFIXES
from bellpull.errors import SetupError

MAX_ADAPTERS = 256
_PREFIX = "|".join(map(re.escape, (*TEXT_PREFIXES, "bert.", "roberta.", "")))
_MODULE = re.compile(rf"(?:{_PREFIX})(?:(?:blk|layers|encoder\.layer)\.(\d+)\.)?(.+)")
_VISION_TOWER = re.compile(
    r"(model\.)?(vision_(tower|model|embedder)|visual|multi_modal_projector|embed_vision|connector)\."
)
_AUDIO_TOWER = re.compile(r"(model\.)?(audio_tower|embed_audio)\.")
# In their GGUF files, the two rows of each RoPE pair of the queries and keys lie side by side.
_PAIRED_ARCHITECTURES = ("llama", "granite", "granitemoe", "smollm3", "mistral3")


class _Fitted(NamedTuple):
    term: Term
    paired_rows: int  # the head size, if B's rows are paired

    def for_core(self, number: int, is_int8: bool) -> _core.LowRank:
        a, b, scale = self.term
        rank, rows = a.shape[0], b.floats() * np.float32(scale)
        if self.paired_rows:
            rows = rows.reshape(-1, self.paired_rows // 2, 2, rank).swapaxes(1, 2).ravel()
        return _core.LowRank(number, rank, a.floats(), rows, is_int8)


def _fit_term(
    lora: LoraFile, checkpoint: Checkpoint, block: Block, linear: Linear, module: str
) -> _Fitted:
    assert linear.name
    term, (in_folder, in_gguf) = lora.terms[module], linear.name
    shape = (term.b.shape[0], term.a.shape[1])
    if shape != linear.tensor.shape:
        raise SetupError(
            f"{lora.path} is for another model: its {module} is {shape}, but "
            f"{checkpoint.path} has {linear.tensor.shape}"
        )
    if term.a.shape[0] > _core.MAX_RANK:
        raise not_plain(lora.path, f"a rank over {_core.MAX_RANK}")
    # llama.cpp's converter puts a recurrent layer's heads in another order.
    if in_folder.startswith("linear_attn.") and bool(lora.architecture) != (
        checkpoint.format == "gguf"
    ):
        raise SetupError(
            f"{lora.path} adapts recurrent layers, so it must have its model's format; "
            "use two folders, or two GGUF files"
        )
    is_paired = lora.architecture in _PAIRED_ARCHITECTURES and in_gguf in ("attn_q", "attn_k")
    return _Fitted(term, block.cache.heads.size if is_paired and block.cache else 0)


def _fit(lora: LoraFile, checkpoint: Checkpoint, model: ModelGraph) -> dict[Tensor, _Fitted]:
    if checkpoint.format == "gguf" and lora.architecture not in (None, checkpoint.architecture):
        raise SetupError(
            f"{lora.path} is for the architecture {lora.architecture!r}, but "
            f"{checkpoint.path} has {checkpoint.architecture!r}"
        )
    places = {
        (block.layer, linear.name[lora.architecture is not None]): (block, linear)
        for block in model.blocks(0, len(model.layers))
        for linear in block.matrices
        if linear.name
    }
    fitted = {}
    for module in lora.terms:
        if _VISION_TOWER.match(module) or _AUDIO_TOWER.match(module):
            continue  # the model then takes only text
        found = _MODULE.fullmatch(module)
        if not (place := found and places.get((int(found[1] or -1), found[2]))):
            raise SetupError(
                f"{lora.path} adapts {module}, which {checkpoint.path} lacks, or which is an "
                "embedding or an expert; check that it is for this model, or "
                "merge it into the model"
            )
        fitted[place[1].tensor] = _fit_term(lora, checkpoint, *place, module)
    return fitted


def _digest(terms: Iterable[Term]) -> str:
    in_order = sorted(terms, key=lambda term: term.a.name)
    tensors = digest_of([tensor for term in in_order for tensor in (term.a, term.b)])
    facts = f"{tensors}{[term.scale for term in in_order]}"
    return blake2b(facts.encode(), digest_size=8).hexdigest()


class Adapters:
    def __init__(self) -> None:
        self.digests: dict[str, str] = {}  # by name, in the order given
        self.of_vision_tower: list[str] = []  # the names of those that adapt it too
        self._fitted: dict[str, dict[Tensor, _Fitted]] = {}  # by digest

    @classmethod
    def read(cls, paths: Sequence[str], checkpoint: Checkpoint, model: ModelGraph) -> "Adapters":
        if len(paths) > MAX_ADAPTERS:
            raise SetupError(f"--lora is given {len(paths)} times; the limit is {MAX_ADAPTERS}")
        adapters = cls()
        for path in paths:
            lora, name = read_lora(path), adapter_name(path)
            if name in adapters.digests:
                raise SetupError(
                    f"{lora.path} would be served as {name!r}, which is taken; "
                    "rename it, or give --lora a link to it that has another name"
                )
            adapters.digests[name] = digest = _digest(lora.terms.values())
            adapters._fitted[digest] = _fit(lora, checkpoint, model)
            adapters.of_vision_tower += [name] * any(map(_VISION_TOWER.match, lora.terms))
        return adapters

    @property
    def numbered(self) -> tuple[str, ...]:
        """The digests in the core's order. A row's terms are added in it, on every engine alike."""
        return tuple(sorted(self._fitted))

    def _on(self, linear: Linear) -> list[tuple[int, _Fitted]]:
        found = (self._fitted[digest].get(linear.tensor) for digest in self.numbered)
        return [(number, own) for number, own in enumerate(found) if own and linear.name]

    def held_bytes(self, linear: Linear, is_int8: bool) -> int:
        elements = sum(own.term.a.elements + own.term.b.elements for _, own in self._on(linear))
        return elements * (1 if is_int8 else 2)

    def for_core(self, linear: Linear, is_int8: bool) -> list[_core.LowRank]:
        return [own.for_core(number, is_int8) for number, own in self._on(linear)]

"""Hands a model's description to the core, and says how much memory its weights take there."""

from collections.abc import Iterable
from hashlib import blake2b

from bellpull import _core
from bellpull.engine.loading.adapters import Adapters
from bellpull.engine.loading.devices import Device, cpu_bytes
from bellpull.engine.loading.experts import Experts
from bellpull.engine.loading.stages import StageLayout
from bellpull.engine.loading.weights.checkpoint import FLOAT_TYPES
from bellpull.engine.loading.weights.packed import PackedTensor
from bellpull.engine.loading.weights.sources import check_type, core_source
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.parts import Linear, Source
from bellpull.engine.models.program import Block
from bellpull.errors import SetupError


def _matrices(blocks: Iterable[Block]) -> list[Linear]:
    """All but the experts'. An embedding that is the output head too counts once."""
    return list({m.tensor: m for b in blocks for m in (*b.tables, *b.matrices)}.values())


def _expert_matrices(blocks: Iterable[Block]) -> list[Linear]:
    return [part for b in blocks if b.experts for mlp in b.experts.mlps for part in mlp]


class Weights:
    """A model, and the type in which each of its matrices is held."""

    def __init__(
        self, model: ModelGraph, quantize: str | None, adapters: Adapters | None = None
    ) -> None:
        self.model = model
        self.adapters = adapters or Adapters()
        self.quantize = quantize and quantize.upper()
        self._head = (
            model.entry.tables[0].tensor if model.pooling else model.exit.matrices[-1].tensor
        )
        self.matrices = self.matrices_of(0, len(model.layers))
        for linear in self.matrices:
            check_type(linear.tensor)
        stored = model.layers[0].matrices[0].tensor
        is_convertible = isinstance(stored, PackedTensor) or stored.type in FLOAT_TYPES
        if self.quantize and not is_convertible and stored.type != self.quantize:
            raise SetupError(
                f"{stored.path} is already quantised, as {stored.type}; leave --quantize out, "
                "or start from F16, BF16 or F32 weights"
            )

    def held_as(self, linear: Linear) -> str:
        if not self.quantize or not linear.tensor.can_be_quantised or linear.is_precise:
            return linear.tensor.type
        # Four bits in the output head cost far more accuracy than they save time.
        return "Q8_0" if linear.tensor is self._head else self.quantize

    def _has_int8_adapters(self, linear: Linear) -> bool:
        """Beside quantised weights, 8 bits lose nothing that shows, and are read twice as fast."""
        return self.held_as(linear) not in FLOAT_TYPES

    def held_bytes(self, device: Device, *linears: Linear) -> int:
        return sum(device.held_bytes(linear.tensor, self.held_as(linear)) for linear in linears)

    def decode_bytes(self, device: Device, block: Block) -> int:
        """The bytes of a block's weights that one decode row reads."""
        moe = block.experts
        experts = self.held_bytes(device, *moe.mlps[0]) * moe.used if moe else 0
        return self.held_bytes(device, *block.matrices) + experts

    def experts(self, stages: list[StageLayout], cache_mib: int | None) -> Experts | None:
        moes = [layer.experts for layer in self.model.layers if layer.experts]
        if not moes:
            return None
        # Any slot must take any layer's expert, and layers may differ in type.
        parts = zip(*(moe.mlps[0] for moe in moes), strict=True)
        slot_bytes = sum(max(cpu_bytes(m.tensor, self.held_as(m)) for m in part) for part in parts)
        first, layers = moes[0], [n for n, layer in enumerate(self.model.layers) if layer.experts]
        experts = Experts(layers, len(first.mlps), first.used, slot_bytes, stages)
        experts.limit_to(cache_mib)
        return experts

    def matrices_of(self, first: int, end: int) -> list[Linear]:
        blocks = self.model.blocks(first, end)
        return _matrices(blocks) + _expert_matrices(blocks)

    def file_bytes(self, first: int, end: int) -> int:
        return sum(linear.tensor.size for linear in self.matrices_of(first, end))

    def layers_bytes(self, device: Device, first: int, end: int) -> tuple[int, int]:
        """What a stage with these layers holds beside its experts, and what those take."""
        blocks = self.model.blocks(first, end)
        dense, experts = _matrices(blocks), _expert_matrices(blocks)
        adapters = sum(self.adapters.held_bytes(m, self._has_int8_adapters(m)) for m in dense)
        return self.held_bytes(device, *dense) + adapters, self.held_bytes(device, *experts)

    def stage_bytes(self, stages: list[StageLayout], experts: Experts | None) -> list[int]:
        slots = experts.stage_slots(experts.slots) if experts else [0] * len(stages)
        if experts and slots[-1] and self.model.draft and self.model.draft.layer.experts:
            slots[-1] += experts.used  # which the draft layer has for itself
        sizes = (self.layers_bytes(stage.device, stage.first, stage.end) for stage in stages)
        return [
            dense + (own * experts.slot_bytes if experts and own else whole)
            for (dense, whole), own in zip(sizes, slots, strict=True)
        ]

    def digest(self, tensors_digest: str, suppressed_tokens: frozenset[int]) -> str:
        """A hash of all that the model's results depend on, but for the device."""
        facts = f"{self.model.settings}{self.quantize}{tensors_digest}{sorted(suppressed_tokens)}"
        return blake2b(facts.encode(), digest_size=6).hexdigest()

    def _source(self, linear: Linear) -> _core.TensorSource:
        return core_source(linear.tensor, self.held_as(linear), linear.paired_rows)

    def _adapters(self, linear: Linear) -> list[_core.LowRank]:
        return self.adapters.for_core(linear, self._has_int8_adapters(linear))

    @property
    def source(self) -> Source:
        return Source(self._source, self._adapters)

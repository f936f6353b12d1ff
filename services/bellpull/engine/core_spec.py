"""Hands a model's description to the core."""

from hashlib import blake2b

import numpy as np

from bellpull import _core
from bellpull.engine.experts import Experts
from bellpull.engine.models.spec import Layer, Model
from bellpull.engine.stages import StageLayout
from bellpull.engine.weights.checkpoint import Tensor
from bellpull.engine.weights.sources import FLOAT_TYPES, check_type, core_source, held_bytes
from bellpull.errors import SetupError

_SAMPLED_BYTES = 4096


class Weights:
    """A model, and the type in which each of its matrices is held."""

    def __init__(self, model: Model, quantize: str | None) -> None:
        self.model = model
        self.head = model.head or model.embedding
        self._quantize = quantize and quantize.upper()
        self.matrices = [model.embedding, *(t for layer in model.layers for t in layer.matrices)]
        self.matrices += [model.head] if model.head else []
        routers = [router for layer in model.layers if (router := layer.feed_forward.router)]
        self._routers = {router.name for router in routers}
        for tensor in (*self.matrices, *routers):
            check_type(tensor)
        stored = model.layers[0].projections.query.type
        if self._quantize and stored not in (*FLOAT_TYPES, self._quantize):
            raise SetupError(
                f"{model.embedding.path} is already quantised, as {stored}; leave --quantize out, "
                "or start from F16, BF16 or F32 weights"
            )

    def held_as(self, tensor: Tensor) -> str:
        # A router is small, and a slight error in it picks another expert.
        if not self._quantize or tensor.type not in FLOAT_TYPES or tensor.name in self._routers:
            return tensor.type
        # Four bits in the output head cost far more accuracy than they save time.
        return "Q8_0" if tensor is self.head else self._quantize

    def held_bytes(self, *tensors: Tensor) -> int:
        return int(sum(held_bytes(t, self.held_as(t)) for t in tensors))

    def decode_bytes(self, layer: Layer) -> int:
        """What one row reads of a layer."""
        mlps, _, used = layer.feed_forward
        return self.held_bytes(*layer.projections) + self.held_bytes(*mlps[0]) * (used or 1)

    def experts(self, stages: list[StageLayout], cache_mib: int | None) -> Experts | None:
        layers = [layer.feed_forward for layer in self.model.layers]
        if layers[0].router is None:
            return None
        # Any slot must take any layer's expert, and layers may differ in type.
        parts = zip(*(layer.mlps[0] for layer in layers), strict=True)
        slot_bytes = sum(max(map(self.held_bytes, part)) for part in parts)
        experts = Experts(
            len(layers), len(layers[0].mlps), layers[0].experts_used, slot_bytes, stages
        )
        experts.limit_to(cache_mib)
        return experts

    def total_bytes(self, stages: int, experts: Experts | None) -> int:
        """The first and the last stage each hold a tied embedding."""
        twice = [self.head] if stages > 1 and self.model.head is None else []
        total = self.held_bytes(*self.matrices, *twice)
        if experts and experts.slots < experts.count:
            mlps = [mlp for layer in self.model.layers for mlp in layer.feed_forward.mlps]
            total += experts.slots * experts.slot_bytes - sum(self.held_bytes(*mlp) for mlp in mlps)
        return total

    def digest(self) -> str:
        """Tells models apart by the start of every tensor; reading all would double the load."""
        model = self.model
        first, scales = (
            model.layers[0],
            (model.norm_epsilon, model.embedding_scale, model.logit_scale),
        )
        digest = blake2b(
            repr((*scales, first.attention, first.feed_forward.experts_used)).encode(),
            digest_size=6,
        )
        norms = [t for layer in model.layers for t in (layer.attention_norm, layer.mlp_norm)]
        for tensor in (*self.matrices, *norms):
            digest.update(f"{tensor.shape}{self.held_as(tensor)}".encode())
            digest.update(tensor.read(_SAMPLED_BYTES))
        return digest.hexdigest()

    def _source(self, tensor: Tensor, paired_rows: int = 0) -> _core.TensorSource:
        return core_source(tensor, self.held_as(tensor), paired_rows)

    def _layer(self, layer: Layer) -> _core.LayerSpec:
        paired_rows = layer.attention.head_size if self.model.rope_pairs_adjacent else 0
        query, key, *others = layer.projections
        mlps, router, experts_used = layer.feed_forward
        rotated = [self._source(query, paired_rows), self._source(key, paired_rows)]
        return _core.LayerSpec(
            _core.AttentionSpec(*layer.attention),
            layer.attention_norm.floats(),
            layer.mlp_norm.floats(),
            [*rotated, *map(self._source, others)],
            [[self._source(tensor) for tensor in mlp] for mlp in mlps],
            self._source(router) if router else None,
            experts_used,
        )

    def core_spec(self) -> _core.ModelSpec:
        model = self.model
        return _core.ModelSpec(
            model.norm_epsilon,
            self._source(model.embedding),
            [self._layer(layer) for layer in model.layers],
            model.final_norm.floats() * np.float32(model.logit_scale),
            self._source(model.head) if model.head else None,
            model.embedding_scale,
        )

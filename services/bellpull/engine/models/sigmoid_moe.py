"""The MLPs of DeepSeek V3 and GLM-4.5: dense at first, and then experts routed by sigmoid."""

from typing import TypeVar

from bellpull.engine.models import transformer as t
from bellpull.engine.models.experts import GGUF_ROUTER, read_experts, read_router
from bellpull.engine.models.parts import MoE, SigmoidRouting, Value, ones
from bellpull.engine.models.program import Block
from bellpull.engine.models.reader import CheckpointReader, Count, Positive, Size

GGUF_KEYS = {
    **t.DRAFT_KEYS,
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}
ROUTER = ("mlp.gate", GGUF_ROUTER)
BIAS = ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias")
SHARED = [(f"mlp.shared_experts.{p}_proj", f"ffn_{p}_shexp") for p in ("gate", "up", "down")]


class Config(t.Config, kw_only=True):
    n_routed_experts: Count = 0
    n_shared_experts: Count = 0
    routed_scaling_factor: Positive = 1.0
    norm_topk_prob: bool = False
    n_group: Size = 1
    topk_group: Size = 1


C = TypeVar("C", bound=Config)


def read_config(reader: CheckpointReader, kind: type[C]) -> C:
    """transformers' defaults for the routing differ by family, so a folder must state it."""
    c = t.main_layers(reader, reader.parse(reader.raw, kind))
    for key in ("routed_scaling_factor", "norm_topk_prob", "n_group", "topk_group"):
        if c.n_routed_experts and not reader.is_gguf and reader.raw.get(key) is None:
            raise reader.unusable(f"config.json lacks `{key}`; copy it from the original model")
    return c


def mlp(block: Block, own: CheckpointReader, x: Value, c: Config) -> None:
    """Adds to the stream."""
    if not own.has(ROUTER):
        block.mlp(x, t.read_mlp(own, x.width, c.intermediate_size), add_to=block.stream)
        return
    if not own.has(BIAS, ""):
        raise own.unusable("its router has no bias; DeepSeek V2's routing is not supported")
    count, hidden = c.n_routed_experts, c.moe_intermediate_size
    logits = block.matmul(x, read_router(own, ROUTER[0], count, x.width))
    if c.n_shared_experts:
        shared = t.read_mlp(own, x.width, c.n_shared_experts * hidden, SHARED)
        block.mlp(x, shared, add_to=block.stream)
    moe = MoE(
        *(read_experts(own, count, x.width, hidden), c.num_experts_per_tok, c.norm_topk_prob),
        scales=ones(count).then(lambda each: each * c.routed_scaling_factor),
        sigmoid=SigmoidRouting(own.vector(BIAS, count, suffix=""), c.n_group, c.topk_group),
    )
    block.moe(x, logits, moe, add_to=block.stream)

"""From an engine's settings to a model that is ready to serve."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

from bellpull import _core
from bellpull.engine import machine
from bellpull.engine.card import make_card
from bellpull.engine.core_spec import Weights
from bellpull.engine.experts import MIB, Experts
from bellpull.engine.models import describe
from bellpull.engine.runner import CoreRunner, warm_up
from bellpull.engine.scheduler import Shape
from bellpull.engine.service import Served
from bellpull.engine.stages import StageLayout, lay_out, parse_split
from bellpull.engine.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.weights.gguf import read_gguf
from bellpull.engine.weights.gguf_vocabulary import gguf_vocabulary
from bellpull.engine.weights.locate import locate
from bellpull.errors import SetupError
from bellpull_schemas.pages import PAGE_TOKENS

DEFAULT_SLOTS = 16
POOL_SHARE = 0.5  # of the memory that is free once the weights are loaded
SMALLEST_POOL = 256

log = logging.getLogger(__name__)

Progress = Callable[[float], None]  # the share that is loaded; it may raise, to give up


@dataclass(frozen=True)
class EngineSettings:
    model: str
    alias: str | None = None
    slots: int | None = None
    groups: int | None = None
    layer_split: str | None = None
    regroup: bool = True
    context: int | None = None
    kv_tokens: int | None = None
    window_tokens: int = 256
    threads: int | None = None
    quantize: str | None = None
    kernels: str | None = None
    moe_cache_mib: int | None = None


def choose_kernels(wanted: str | None) -> str:
    usable = _core.instruction_sets()
    if wanted is not None and wanted not in usable:
        raise SetupError(
            f"this processor cannot run the {wanted} kernels; use {' or '.join(usable)}"
        )
    return wanted or usable[0]


def choose_shape(settings: EngineSettings, stages: int) -> Shape:
    groups = settings.groups or stages
    slots = settings.slots or -(-DEFAULT_SLOTS // groups) * groups
    if slots % groups:
        origin = "" if settings.groups else " (one for each stage)"
        raise SetupError(
            f"--batch-groups is {groups}{origin}, which "
            f"does not divide --batch {slots}; use --batch {-(-slots // groups) * groups}"
        )
    return Shape(slots, groups, stages, settings.window_tokens, settings.regroup)


def choose_pool(
    settings: EngineSettings, weights: Weights, shape: Shape, needed: int
) -> tuple[int, int]:
    """The context and the pool, in tokens."""
    model = weights.model
    context = settings.context or model.context
    if context > model.context:
        log.warning("the model was trained on %d tokens; its text decays past that", model.context)
    free = machine.free_memory()
    per_token = sum(4 * c.heads.keys * c.heads.size for c in model.program.caches)
    room = (free - needed) // per_token
    if room * POOL_SHARE < SMALLEST_POOL:
        advice = "--moe-cache-mib" if model.layers[0].mixture else "--quantize"
        raise SetupError(
            f"the weights need {needed // MIB} MiB and the KV cache a little more, but only "
            f"{free // MIB} MiB are free; use {advice}, or a smaller model"
        )
    kv_tokens = settings.kv_tokens or min(
        shape.slots * context, max(int(room * POOL_SHARE), min(context, int(room * 0.9)))
    )
    if kv_tokens > room:
        raise SetupError(
            f"--kv-tokens {kv_tokens} needs {kv_tokens * per_token // MIB} MiB, but "
            f"{(free - needed) // MIB} MiB are free beside the weights; use {room} at most"
        )
    kv_tokens = -(-kv_tokens // PAGE_TOKENS) * PAGE_TOKENS
    if kv_tokens < context:
        log.warning("the KV pool limits a request to %d tokens (--kv-tokens)", kv_tokens)
    return context, kv_tokens


def choose_stages(settings: EngineSettings, weights: Weights) -> list[StageLayout]:
    allowed = os.sched_getaffinity(0)
    layer_bytes = [weights.decode_bytes(layer) for layer in weights.model.layers]
    nodes = len(machine.numa_nodes(allowed))
    cuts = parse_split(
        settings.layer_split, layer_bytes, weights.decode_bytes(weights.model.exit), nodes
    )
    return lay_out(cuts, len(layer_bytes), settings.threads or machine.default_threads(), allowed)


def start_pipeline(
    weights: Weights,
    stages: list[StageLayout],
    kv_tokens: int,
    kernels: str,
    loading: _core.Loading,
    experts: Experts | None,
) -> _core.Pipeline:
    """Returns at once; the stages load on their own threads."""
    spec, pages = weights.core_spec(), kv_tokens // PAGE_TOKENS
    pools = _core.Pools(pages, pages, 8, _core.CacheType.F16)
    expert_slots = experts.stage_slots(experts.slots) if experts else [0] * len(stages)
    return _core.Pipeline(
        [
            _core.StagePlan.cpu(
                spec, s.first, s.end, pools, slots, s.threads, kernels, s.cpus, loading
            )
            for s, slots in zip(stages, expert_slots, strict=True)
        ]
    )


def load(settings: EngineSettings, progress: Progress) -> Served:
    try:
        return _load(settings, progress)
    except OSError as error:
        raise SetupError(f"cannot read the model: {error}") from None


def _load(settings: EngineSettings, progress: Progress) -> Served:
    kernels = choose_kernels(settings.kernels)
    located = locate(settings.model)
    is_folder = located.path.is_dir()
    checkpoint = read_folder(located.path) if is_folder else read_gguf(located.path)
    weights = Weights(describe(checkpoint), settings.quantize or located.quantize)
    stages = choose_stages(settings, weights)
    shape = choose_shape(settings, len(stages))
    experts = weights.experts(stages, settings.moe_cache_mib)
    if experts is None and settings.moe_cache_mib is not None:
        log.warning("--moe-cache-mib changes nothing: this model has no experts")
    held_bytes = sum(weights.stage_bytes(stages, experts))
    context, kv_tokens = choose_pool(settings, weights, shape, held_bytes)

    loading = _core.Loading()
    pipeline = start_pipeline(weights, stages, kv_tokens, kernels, loading, experts)
    try:
        vocabulary = folder_vocabulary(checkpoint) if is_folder else gguf_vocabulary(checkpoint)
        card = make_card(vocabulary, weights.model.vocabulary)
        total = sum(linear.tensor.elements for linear in weights.matrices)
        try:
            while not pipeline.wait_ready(0.1):
                progress(min(1.0, loading.weights / total))
        except (ValueError, RuntimeError, MemoryError) as error:
            raise SetupError(f"cannot load {located.path}: {error}") from None
    except BaseException:
        loading.cancel()
        pipeline.close()
        raise

    name = settings.alias or located.name
    log.info(
        "loaded %s: %d MiB of weights, %s kernels, context %d, %d slots, KV pool of %d tokens",
        *(name, held_bytes // MIB, kernels, context),
        *(shape.slots, kv_tokens),
    )
    if experts:
        log.info("the expert cache holds %d of %d experts", experts.slots, experts.count)
    for index, s in enumerate(stages):
        where = f" on CPUs {','.join(map(str, s.cpus))}" if s.cpus else ""
        log.info(
            "stage %d: layers %d to %d, threads: %d%s", index, s.first, s.end - 1, s.threads, where
        )
    return Served(
        name=name,
        card=card,
        fingerprint=f"{weights.digest()}-cpu-{kernels}-f16-k{_core.KERNEL_VERSION}",
        eos_tokens=vocabulary.eos_tokens,
        context=context,
        kv_tokens=kv_tokens,
        shape=shape,
        runner=CoreRunner(pipeline),
        warm_up=warm_up(pipeline, card.vocabulary),
        experts=experts,
        is_memory_short=machine.is_memory_short,
    )

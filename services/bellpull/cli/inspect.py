"""`bellpull inspect`: what a model is and what it would need, from its headers alone."""

from collections import Counter, defaultdict
from operator import itemgetter
from typing import Any

from bellpull.cli.terminal import print_table, size_text
from bellpull.engine.loading.plan import LoadPlan, plan_loading
from bellpull.engine.loading.settings import EngineSettings


def _types(planned: LoadPlan) -> list[dict[str, Any]]:
    """Totals for each type in the file, and the type that it is held as."""
    device = planned.capacity.stages[0].device
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for weights in filter(None, (planned.model.weights, planned.encoder)):
        for linear in weights.matrices:
            tensor = linear.tensor
            totals[tensor.stored_as, weights.held_as(linear)].update(
                matrices=1,
                weights=tensor.elements,
                file_bytes=tensor.size + (tensor.scales.size if tensor.scales else 0),
                memory_bytes=weights.held_bytes(device, linear),
            )
    rows = [{"type": kind, "held_as": held_as, **sums} for (kind, held_as), sums in totals.items()]
    return sorted(rows, key=itemgetter("weights"), reverse=True)


def report(settings: EngineSettings) -> dict[str, Any]:
    planned = plan_loading(settings)
    found, capacity = planned.model, planned.capacity
    model, experts = found.weights.model, capacity.experts
    blocks = model.blocks(0, len(model.layers))
    return {
        "name": found.name,
        "path": str(found.checkpoint.path),
        "download_bytes": found.download_bytes,
        "format": found.checkpoint.format,
        "family": found.checkpoint.architecture,
        "task": model.task,
        "pooling": model.pooling and model.pooling.mode,
        "adapters": list(found.weights.adapters.digests),
        "layers": len(model.layers),
        "vocabulary": model.vocabulary,
        "trained_context": model.context,
        "has_chat_template": found.vocabulary().chat_template is not None,
        "takes_images": planned.encoder is not None,
        "experts": experts and {"count": experts.count, "held": experts.slots},
        "on_disk_bytes": sum(tensor.size for block in blocks for tensor in block.on_disk),
        "types": _types(planned),
        "stages": [
            {
                "device": stage.device.name,
                "first_layer": stage.first,
                "last_layer": stage.end - 1,
                "weight_bytes": cost.weights,
                "kv_bytes_per_token": cost.token,
                "sliding_kv_bytes_per_token": cost.sliding_token,
                "state_bytes_per_sequence": cost.state,
                "cache_bytes": cost.cache_bytes(capacity.pools),
            }
            for stage, cost in zip(capacity.stages, capacity.costs, strict=True)
        ],
        "slots": capacity.config.slots,
        "context": capacity.context,
        "kv_tokens": capacity.kv_tokens,
        "fits": capacity.problem is None,
        "problem": capacity.problem,
    }


def _type_row(kind: dict[str, Any]) -> dict[str, str]:
    change = "" if kind["held_as"] == kind["type"] else f" as {kind['held_as']}"
    return {
        "Type": kind["type"] + change,
        "Matrices": f"{kind['matrices']:,}",
        "Weights": f"{kind['weights'] / 1e6:,.1f} M",
        "In the file": size_text(kind["file_bytes"]),
        "In memory": size_text(kind["memory_bytes"]),
    }


def _stage_rows(stages: list[dict[str, Any]]) -> list[dict[str, str]]:
    headings = {
        "weight_bytes": "Weights",
        "kv_bytes_per_token": "KV a token",
        "sliding_kv_bytes_per_token": "Sliding KV a token",
        "state_bytes_per_sequence": "State a sequence",
        "cache_bytes": "Full cache",
    }
    used = [key for key in headings if any(stage[key] for stage in stages)]
    has_gpu = any(stage["device"] != "cpu" for stage in stages)
    return [
        {"Stage": str(index), "Layers": f"{stage['first_layer']} to {stage['last_layer']}"}
        | ({"Device": stage["device"]} if has_gpu else {})
        | {headings[key]: size_text(stage[key]) for key in used}
        for index, stage in enumerate(stages)
    ]


def print_report(found: dict[str, Any]) -> None:
    facts = [
        f"{found['family']} in {found['format']}",
        f"{found['layers']} layers",
        f"{found['vocabulary']:,} tokens",
        f"trained on a context of {found['trained_context']:,}",
    ]
    if experts := found["experts"]:
        facts.append(f"{experts['held']:,} of {experts['count']:,} experts in memory")
    facts += ["takes images"] * found["takes_images"]
    if found["pooling"]:
        facts.append(
            "reranks" if found["task"] == "rerank" else f"embeds by {found['pooling']} pooling"
        )
    elif not found["has_chat_template"]:
        facts.append("no chat template")
    facts += [f"the adapter {name}" for name in found["adapters"]]
    if found["download_bytes"]:
        facts.append(f"{size_text(found['download_bytes'])} to download")
    longest = min(found["context"], found["kv_tokens"])
    if not found["fits"]:
        verdict = f"It does not fit: {found['problem']}."
    elif found["pooling"]:
        verdict = f"It fits, and a text may have {longest:,} tokens."
    else:
        verdict = (
            f"It fits: {found['slots']} slots share {found['kv_tokens']:,} tokens of KV cache, "
            f"and a request may use {longest:,}."
        )
    print(f"{found['name']}: {', '.join(facts)}\n")
    for rows in ([_type_row(kind) for kind in found["types"]], _stage_rows(found["stages"])):
        print_table(rows, left=("Type", "Stage"))
        print()
    if found["on_disk_bytes"]:
        print(f"Its n-gram table, of {size_text(found['on_disk_bytes'])}, stays on disk.")
    print(verdict)

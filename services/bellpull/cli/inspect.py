"""`bellpull inspect`: what a model is and what it would need, from its headers alone."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from bellpull.cli.options import ConfigFile, EngineFlags, flag
from bellpull.cli.tables import print_table
from bellpull.errors import SetupError

if TYPE_CHECKING:
    from bellpull.engine.loading.plan import LoadPlan


@dataclass
class InspectFlags(EngineFlags):
    """An engine's flags, so that `serve` can be swapped for `inspect`."""

    model: Annotated[str, flag("--model", "The same as MODEL.", "-m", hidden=True)] = ""
    config: ConfigFile = None
    given: Annotated[
        str, typer.Argument(metavar="MODEL", help="Hub id, repo:QUANT, folder or GGUF file.")
    ] = ""
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False


def _types(planned: "LoadPlan") -> list[dict[str, Any]]:
    every, device = (planned.model.weights, planned.encoder), planned.capacity.stages[0].device
    found: dict[tuple[str, str], list[tuple[int, int, int]]] = defaultdict(list)
    for weights in filter(None, every):
        for linear in weights.matrices:
            tensor = linear.tensor
            stored = tensor.size + (tensor.scales.size if tensor.scales else 0)
            sizes = (tensor.elements, stored, weights.held_bytes(device, linear))
            found[tensor.type, weights.held_as(linear)].append(sizes)
    names = ("weights", "file_bytes", "memory_bytes")
    rows: list[dict[str, Any]] = [
        {"type": kind, "held_as": held_as, "matrices": len(sizes)}
        | dict(zip(names, map(sum, zip(*sizes, strict=True)), strict=True))
        for (kind, held_as), sizes in found.items()
    ]
    return sorted(rows, key=lambda row: -row["weights"])


def report(planned: "LoadPlan") -> dict[str, Any]:
    found, capacity = planned.model, planned.capacity
    model, experts = found.weights.model, capacity.experts
    return {
        "name": found.name,
        "path": str(found.checkpoint.path),
        "format": found.checkpoint.format,
        "family": found.checkpoint.architecture,
        "layers": len(model.layers),
        "vocabulary": model.vocabulary,
        "trained_context": model.context,
        "has_chat_template": found.vocabulary().chat_template is not None,
        "takes_images": planned.encoder is not None,
        "experts": experts and {"count": experts.count, "held": experts.slots},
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


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:,.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _type_row(kind: dict[str, Any]) -> dict[str, str]:
    change = "" if kind["held_as"] == kind["type"] else f" as {kind['held_as']}"
    return {
        "Type": kind["type"] + change,
        "Matrices": f"{kind['matrices']:,}",
        "Weights": f"{kind['weights'] / 1e6:,.1f} M",
        "In the file": _size(kind["file_bytes"]),
        "In memory": _size(kind["memory_bytes"]),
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
        | {headings[key]: _size(stage[key]) for key in used}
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
    facts += ["no chat template"] * (not found["has_chat_template"])
    verdict = (
        f"It fits: {found['slots']} slots share {found['kv_tokens']:,} tokens of KV cache, "
        f"and a request may use {min(found['context'], found['kv_tokens']):,}."
        if found["fits"]
        else f"It does not fit: {found['problem']}."
    )
    console = Console()
    console.print(Text(f"{found['name']}: {', '.join(facts)}\n"), soft_wrap=True)
    for rows in ([_type_row(kind) for kind in found["types"]], _stage_rows(found["stages"])):
        print_table(rows, left=("Type", "Stage"))
        console.print()
    console.print(Text(verdict), soft_wrap=True)


def inspect(flags: InspectFlags) -> None:
    """Show a model's family, types and memory, and whether it fits, without loading it."""
    from bellpull.cli.loading import engine_settings
    from bellpull.engine.loading.plan import plan_loading

    if not (model := flags.given or flags.model):
        raise SetupError("name a model: `bellpull inspect` takes a hub id, a folder or a GGUF file")
    found = report(plan_loading(engine_settings(replace(flags, model=model))))
    if flags.as_json:
        print(json.dumps(found, indent=2))
    else:
        print_report(found)
    raise typer.Exit(0 if found["fits"] else 1)

"""What `bellpull list`, `experts` and `usage` print."""

from typing import Any

from bellpull.cli.terminal import harmless, print_table, size_text

_USAGE_HEADINGS = {
    "requests": "Requests",
    "failed": "Failed",
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Cached",
    "generated_tokens": "Generated",
}


def served_model(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry of /v1/models, with the keys that a model on disk has."""
    meta, status = entry.get("meta") or {}, entry.get("status") or {}
    state = "failed" if status.get("failed") else status.get("value")
    found = {"name": entry.get("id"), "task": entry.get("task"), "state": state}
    found |= {key: meta.get(key) for key in ("family", "type", "size")}
    return found | {"parameters": meta.get("n_params"), "adapter_of": entry.get("parent")}


def _model_row(model: dict[str, Any]) -> dict[str, str]:
    row = {key.title(): str(model.get(key) or "") for key in ("name", "task", "family", "type")}
    size, parent = model.get("size"), model.get("adapter_of")
    row["Size"] = size_text(size) if size and not parent else ""
    if "where" in model:
        return row | {"Where": model["where"]}
    return row | {"State": f"{model['state'] or ''}" + f", adapter of {parent}" * bool(parent)}


def print_models(models: list[dict[str, Any]]) -> None:
    if not models:
        print("No models. `bellpull pull OWNER/REPOSITORY` downloads one.")
        return
    rows = [_model_row(model) for model in models]
    print_table(rows, left=rows[0].keys() - {"Size"})
    for model in models:
        if problem := model.get("problem"):
            print(harmless(f"{model['name']} cannot be served: {problem}"))


def _cache_size_row(size: dict[str, Any], held: int) -> dict[str, str]:
    return {
        "--moe-cache-mib": str(size["mib"]),
        "Experts": str(size["experts"]),
        "Decode hit rate": f"{size['hit_rate']:.0%}",
        "": "now" if size["experts"] == held else "",
    }


def print_experts(engines: list[dict[str, Any]]) -> None:
    if not engines:
        print("No engine serves a mixture-of-experts model.")
    for engine in engines:
        held = f"holds {engine['held']} of {engine['experts']} experts"
        line = f"{engine['engine']} ({engine['model']}) {held}"
        if lookups := engine["hits"] + engine["misses"]:
            line += f"; hit rate so far {engine['hits'] / lookups:.1%}, prompts included"
        print(harmless(line))
        if engine["sizes"]:
            print_table([_cache_size_row(size, engine["held"]) for size in engine["sizes"]])
        else:
            print("Generate some text, and other sizes can be tried on its routing.")


def print_usage(usage: list[dict[str, Any]]) -> None:
    rows = [
        {"Key": used["key"] or "(no key)"}
        | {heading: f"{used[count]:,}" for count, heading in _USAGE_HEADINGS.items()}
        for used in usage
    ]
    if rows:
        print_table(rows, left=("Key",))
    else:
        print("No requests since this gateway started.")
